/* As little of a JPEG as a window needs, through libjpeg-turbo. */
#include <setjmp.h>
#include <stdio.h>

#include "kernel.h"

#include <jpeglib.h>

#ifndef LIBJPEG_TURBO_VERSION_NUMBER
#error "The image kernel needs libjpeg-turbo 2 or later"
#endif

enum { COLOUR_MARGIN = 4, ROWS_AT_ONCE = 16 };

typedef struct {
    struct jpeg_error_mgr manager;
    jmp_buf escape;
} Errors;

int jpeg_version(void) { return LIBJPEG_TURBO_VERSION_NUMBER; }

/* libjpeg's own handler would end the process. */
static void on_error(j_common_ptr decoder) { longjmp(((Errors *)decoder->err)->escape, 1); }

/* Cut or corrupt data is only a warning to libjpeg, which then goes on with grey filler. */
static void on_message(j_common_ptr decoder, int level) {
    if (level < 0) on_error(decoder);
}

/* A file of several scans can end properly and still lack a colour or a level of detail. */
static bool has_every_scan(j_decompress_ptr decoder) {
    for (int colour = 0; colour < decoder->num_components; colour++) {
        if (!decoder->comp_info[colour].quant_table) return false;
        for (int k = 0; decoder->progressive_mode && k < DCTSIZE2; k++)
            if (decoder->coef_bits[colour][k]) return false;
    }
    return true;
}

/* Colour is interpolated from its neighbours, so a few more columns keep the window's edges exact. */
static Span crop_columns(j_decompress_ptr decoder, Span wanted) {
    JDIMENSION left = wanted.start > COLOUR_MARGIN ? wanted.start - COLOUR_MARGIN : 0;
    JDIMENSION right = wanted.stop + COLOUR_MARGIN;
    JDIMENSION width = (right < decoder->output_width ? right : decoder->output_width) - left;
    jpeg_crop_scanline(decoder, &left, &width); /* It rounds the left edge down to a block */
    return (Span){(int)left, (int)(left + width)};
}

static void read_rows(j_decompress_ptr decoder, uint8_t *pixels, size_t stride, int count) {
    for (int done = 0; done < count;) {
        JSAMPROW rows[ROWS_AT_ONCE];
        int run = count - done < ROWS_AT_ONCE ? count - done : ROWS_AT_ONCE;
        for (int i = 0; i < run; i++) rows[i] = pixels + (size_t)(done + i) * stride;
        if (!(run = (int)jpeg_read_scanlines(decoder, rows, run))) on_error((j_common_ptr)decoder);
        done += run;
    }
}

/* Damage within the window often shows only at the end of the data. So the rest is parsed too, but makes no pixels.
   The last row must be read, because libjpeg parses nothing when it skips to the very end. */
static void check_the_rest(j_decompress_ptr decoder, uint8_t *spare_row) {
    JDIMENSION left = decoder->output_height - decoder->output_scanline;
    if (left > 1) jpeg_skip_scanlines(decoder, left - 1);
    if (left) read_rows(decoder, spare_row, 0, 1);
    jpeg_finish_decompress(decoder);
}

static bool decode(j_decompress_ptr decoder, const Request *request, Scratch *scratch, Region *region) {
    jpeg_read_header(decoder, TRUE);
    if ((int)decoder->image_height != request->header.height || (int)decoder->image_width != request->header.width)
        return false;
    decoder->out_color_space = request->channels == 3 ? JCS_RGB : JCS_GRAYSCALE;
    decoder->scale_num = 1;
    decoder->scale_denom = request->shrink;
    jpeg_calc_output_dimensions(decoder);

    int height = (int)decoder->output_height, width = (int)decoder->output_width;
    Span rows = request->rows, columns = request->columns;
    bool whole = rows.stop - rows.start == height && columns.stop - columns.start == width;
    /* With rare samplings, cropping gives wrong colours and skipping may never return. Such files are decoded whole. */
    if (decoder->max_h_samp_factor > 2 || decoder->max_v_samp_factor > 2)
        rows = (Span){0, height}, columns = (Span){0, width};
    /* Older releases of libjpeg-turbo also have faults where coarse colour meets cropping or skipping. */
    decoder->do_fancy_upsampling = !(whole && request->coarse_colour);
    jpeg_start_decompress(decoder);
    if (jpeg_has_multiple_scans(decoder) && !has_every_scan(decoder)) return false;

    columns = crop_columns(decoder, columns);
    /* No row starts on a multiple of 16 bytes, because libjpeg-turbo writes such rows past the processor's caches. */
    size_t stride = ((size_t)(columns.stop - columns.start) * request->channels + 15) / 16 * 16;
    int count = rows.stop - rows.start;
    uint8_t *pixels = reserve(scratch, 1 + stride * (count + 1) + SLACK);
    if (!pixels) return false;
    pixels += 1;
    jpeg_skip_scanlines(decoder, rows.start);
    read_rows(decoder, pixels, stride, count);
    check_the_rest(decoder, pixels + stride * count);
    *region = (Region){pixels, rows, columns, stride};
    return true;
}

/* Each file gets a new decoder: a used one would lend its tables to a file that has lost its own. */
bool decode_jpeg(const uint8_t *file, size_t size, const Request *request, Scratch *scratch, Region *region) {
    struct jpeg_decompress_struct decoder;
    Errors errors;
    decoder.err = jpeg_std_error(&errors.manager);
    errors.manager.error_exit = on_error;
    errors.manager.emit_message = on_message;
    volatile bool decoded = false;
    if (!setjmp(errors.escape)) {
        jpeg_create_decompress(&decoder);
        jpeg_mem_src(&decoder, file, (unsigned long)size);
        decoded = decode(&decoder, request, scratch, region);
    }
    jpeg_destroy_decompress(&decoder);
    return decoded;
}
