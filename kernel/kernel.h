/* The image kernel: windows of JPEG files or of pixels, resized into a batch. Only module.c knows Python. */
#ifndef KERNEL_H
#define KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Memory that grows, and serves one picture after another. */
typedef struct {
    void *data;
    size_t size;
} Scratch;

/* Room for `size` bytes, or NULL. What `scratch` held is lost. */
void *reserve(Scratch *scratch, size_t size);

/* The places from `start` up to `stop` along one axis. */
typedef struct {
    int start, stop;
} Span;

/* A rectangle of a picture's pixels, as they are stored. `data` is the one at (rows.start, columns.start). */
typedef struct {
    const uint8_t *data;
    Span rows, columns;
    size_t stride;
} Region;

/* ---- header.c ---- */

typedef struct {
    int height, width; /* As stored */
    int orientation;   /* As in EXIF: 1 is upright, and 5 to 8 swap the axes */
} Header;

/* False unless `file` starts as a grey or colour JPEG with 8-bit samples does. */
bool read_header(const uint8_t *file, size_t size, Header *header);

/* ---- decode.c ---- */

typedef struct {
    Header header;
    int channels;       /* 1 or 3 */
    int shrink;         /* 1, 2, 4 or 8 stored pixels become one, along each axis */
    bool coarse_colour; /* Colour samples may be repeated instead of interpolated */
    Span rows, columns; /* What is needed, after shrinking */
} Request;

/* Decode at least what `request` asks for. False if libjpeg finds anything amiss, anywhere in the file. */
bool decode_jpeg(const uint8_t *file, size_t size, const Request *request, Scratch *scratch, Region *region);

/* The version of libjpeg-turbo that the kernel was built with. */
int jpeg_version(void);

/* ---- filter.c ---- */

enum { WEIGHT_BITS = 14 };

/* How one axis of a window is resized. */
typedef struct {
    double start, length; /* The window, in pixels of the source */
    Span limits;          /* The pixels that the filter may read */
    int count;            /* Pixels in the result */
    bool cubic;
} Axis;

/* Pixel i of the result is the sum of `weights[i * taps + k]` times source pixel `first[i] + k`. */
typedef struct {
    int count;
    int taps; /* An even number. Those beyond the axis's reach weigh 0 */
    int *first;
    int16_t *weights;
} Filter;

/* The source pixels that `axis` reads. */
Span reach_of(const Axis *axis);

/* False if there is no memory. `first` counts from the start of the axis's reach. */
bool make_filter(const Axis *axis, Scratch *scratch, Filter *filter);

/* ---- resize.c and avx2.c ---- */

/* Lines are resized this many at a time, and may be read or written this many bytes past their ends. */
enum { LINES = 4, SLACK = 32 };

/* Where a resized window goes. The steps, in bytes, turn it upright. */
typedef struct {
    uint8_t *first;
    ptrdiff_t row_step, column_step;
} Target;

/* The two inner loops. Every implementation gives the same bits. */
typedef struct {
    /* Byte i of `line` from byte i of each of `taps` rows. It reads nothing past their `size` bytes. */
    void (*down)(const uint8_t *const *rows, const int16_t *weights, int taps, size_t size, uint8_t *line);
    /* Each of the `LINES` lines, resized along its length. */
    void (*along)(uint8_t *const *lines, const Filter *filter, int channels, uint8_t *const *results);
} Loops;

extern const Loops plain_loops;

/* The AVX2 loops if this processor has them, and else the plain ones. */
const Loops *fastest_loops(void);

/* What stays the same for all pictures of one call. */
typedef struct {
    int height, width, channels; /* Of each image in the batch */
    bool cubic;
    const Loops *loops;
    Scratch pixels, down, along, lines, rows, axes;
} Painter;

/* False if there is no memory. `region` must cover the reach of both axes. */
bool resize(Painter *painter, const Region *region, const Axis *down, const Axis *along, Target target);

/* ---- paint.c ---- */

/* A part of the upright picture, and the size that it becomes. It matches `Window` in images/crops. */
typedef struct {
    double top, left, height, width, rows, columns;
    double cut_out; /* Not 0 if the filter is kept from the pixels around the window */
} Window;

typedef struct {
    const uint8_t *data;
    size_t size;
    Header header;
    bool is_file; /* Otherwise `data` is pixels, row by row */
} Picture;

typedef enum { PAINTED, NOT_DECODED, NO_MEMORY } Outcome;

/* Write each of `count` windows of `picture` in an image of its own, `image_step` bytes apart. */
Outcome paint(Painter *painter, const Picture *picture, const Window *windows, size_t count, uint8_t *images,
              ptrdiff_t image_step);

void release_painter(Painter *painter);

#endif
