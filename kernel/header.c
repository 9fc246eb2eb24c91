/* The size and orientation of a JPEG, which decide its crop before anything is decoded. */
#include <string.h>

#include "kernel.h"

enum { APP1 = 0xE1, START_OF_SCAN = 0xDA, ORIENTATION_TAG = 0x0112, TIFF_SHORT = 3, TIFF_ENTRY = 12 };

static uint32_t number_at(const uint8_t *bytes, int length, bool little_endian) {
    uint32_t number = 0;
    for (int i = 0; i < length; i++) number = number << 8 | bytes[little_endian ? length - 1 - i : i];
    return number;
}

/* The orientation in the first directory of a TIFF structure, or 0. */
static int exif_orientation(const uint8_t *tiff, size_t size) {
    if (size < 8) return 0;
    bool little = tiff[0] == 'I';
    size_t at = number_at(tiff + 4, 4, little);
    if (at > size - 2) return 0;
    uint32_t entries = number_at(tiff + at, 2, little);
    for (at += 2; entries && at + TIFF_ENTRY <= size; at += TIFF_ENTRY, entries--) {
        if (number_at(tiff + at, 2, little) != ORIENTATION_TAG) continue;
        bool is_short = number_at(tiff + at + 2, 2, little) == TIFF_SHORT;
        uint32_t value = number_at(tiff + at + 8, is_short ? 2 : 4, little);
        return value <= 8 ? (int)value : 0;
    }
    return 0;
}

/* The orientation in XMP text, as an attribute or an element, or 0. */
static int xmp_orientation(const uint8_t *text, size_t size) {
    static const char name[] = "tiff:Orientation";
    const size_t length = sizeof name - 1;
    for (size_t at = 0; at + length + 3 <= size; at++) {
        if (text[at] != name[0] || memcmp(text + at, name, length)) continue;
        const uint8_t *rest = text + at + length;
        int digit = rest[0] == '>' ? rest[1] : rest[0] == '=' && rest[1] == '"' ? rest[2] : 0;
        if (digit >= '1' && digit <= '8') return digit - '0';
    }
    return 0;
}

/* Baseline, extended and progressive frames, with either entropy coder. */
static bool is_frame(int marker) { return (marker >= 0xC0 && marker <= 0xC2) || marker == 0xC9 || marker == 0xCA; }

bool read_header(const uint8_t *file, size_t size, Header *header) {
    if (size < 2 || file[0] != 0xFF || file[1] != 0xD8) return false;
    const uint8_t *frame = NULL;
    int exif = 0, xmp = 0;
    for (size_t at = 2; at + 4 <= size && file[at] == 0xFF;) {
        int marker = file[at + 1];
        if (marker == 0xFF) { /* Padding */
            at++;
            continue;
        }
        if (marker == START_OF_SCAN) {
            if (!frame || frame[0] != 8 || (frame[5] != 1 && frame[5] != 3)) return false;
            header->height = (int)number_at(frame + 1, 2, false);
            header->width = (int)number_at(frame + 3, 2, false);
            header->orientation = exif ? exif : xmp ? xmp : 1;
            return header->height && header->width;
        }
        size_t length = number_at(file + at + 2, 2, false);
        if (length < 2 || length > size - at - 2) return false;
        const uint8_t *body = file + at + 4;
        at += 2 + length;
        length -= 2;
        if (is_frame(marker) && length >= 6) {
            frame = body;
        } else if (marker == APP1 && length >= 6 && !memcmp(body, "Exif", 5)) {
            exif = exif ? exif : exif_orientation(body + 6, length - 6);
        } else if (marker == APP1 && !exif && !xmp) {
            xmp = xmp_orientation(body, length);
        }
    }
    return false;
}
