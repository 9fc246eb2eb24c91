/* One picture into the batch. Windows are cut from the pixels as they are stored, and only the result is turned. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

static bool swaps_axes(int orientation) { return orientation > 4; }
static bool flips_rows(int orientation) { return orientation % 4 == 3 || orientation % 4 == 0; }
static bool flips_columns(int orientation) { return orientation % 4 == 2 || orientation % 4 == 3; }

/* How much a picture shrinks, less what must be kept in hand. images/portable has the same rule and its reasons. */
static double reduction_of(const Painter *painter, Header header, const Window *windows, size_t count) {
    if (header.height < 64 || header.width < 64) return 1;
    double least = INFINITY;
    for (const Window *window = windows; window < windows + count; window++)
        least = fmin(least, fmin(window->height / window->rows, window->width / window->columns));
    return least * (painter->cubic ? 0.5 : 1) * (windows->cut_out ? 0.75 : 1);
}

static int shrink_for(double reduction) {
    return reduction < 3 ? 1 : reduction < 16.0 / 3 ? 2 : reduction < 32.0 / 3 ? 4 : 8;
}

/* One side of a window, on a stored axis of `size` pixels that is decoded at 1 / `shrink`. */
static Axis stored_axis(double start, double length, double count, int size, bool flipped, int shrink) {
    Axis axis = {.limits = {0, (size + shrink - 1) / shrink}, .count = (int)count};
    axis.start = fmin(fmax(0, flipped ? size - start - length : start), size) / shrink;
    axis.length = fmin(length / shrink, axis.limits.stop - axis.start);
    return axis;
}

static void keep_within_window(Axis *axis) {
    int start = (int)fmin(axis->start, axis->limits.stop - 1);
    axis->limits = (Span){start, (int)fmin(fmax(ceil(axis->start + axis->length), start + 1), axis->limits.stop)};
}

/* Set `axes[0]` to run down the stored picture, and `axes[1]` along it. */
static void stored_axes(const Window *window, Header header, int shrink, bool cubic, Axis axes[2]) {
    bool swapped = swaps_axes(header.orientation);
    int height = swapped ? header.width : header.height, width = swapped ? header.height : header.width;
    axes[swapped] =
        stored_axis(window->top, window->height, window->rows, height, flips_rows(header.orientation), shrink);
    axes[!swapped] =
        stored_axis(window->left, window->width, window->columns, width, flips_columns(header.orientation), shrink);
    for (int i = 0; i < 2; i++) {
        axes[i].cubic = cubic;
        if (window->cut_out) keep_within_window(&axes[i]);
    }
}

/* The window's place in `image`: upright, in the middle, and between black bars if it is smaller. */
static Target target_in(const Painter *painter, uint8_t *image, const Window *window, int orientation) {
    int rows = (int)window->rows, columns = (int)window->columns;
    ptrdiff_t right = painter->channels, down = right * painter->width;
    if (rows < painter->height || columns < painter->width) memset(image, 0, (size_t)down * painter->height);
    int top = (painter->height - rows) / 2, left = (painter->width - columns) / 2;
    image += (flips_rows(orientation) ? top + rows - 1 : top) * down;
    image += (flips_columns(orientation) ? left + columns - 1 : left) * right;
    if (flips_rows(orientation)) down = -down;
    if (flips_columns(orientation)) right = -right;
    return swaps_axes(orientation) ? (Target){image, right, down} : (Target){image, down, right};
}

static Span joined(Span a, Span b) {
    return (Span){a.start < b.start ? a.start : b.start, a.stop > b.stop ? a.stop : b.stop};
}

Outcome paint(Painter *painter, const Picture *picture, const Window *windows, size_t count, uint8_t *images,
              ptrdiff_t image_step) {
    Header header = picture->header;
    double reduction = picture->is_file ? reduction_of(painter, header, windows, count) : 1;
    Request request = {.header = header, .channels = painter->channels, .shrink = shrink_for(reduction)};
    request.coarse_colour = reduction >= 1.6 && !windows->cut_out;

    Axis(*axes)[2] = reserve(&painter->axes, count * sizeof *axes);
    if (!axes) return NO_MEMORY;
    for (size_t i = 0; i < count; i++) {
        stored_axes(&windows[i], header, request.shrink, painter->cubic, axes[i]);
        Span rows = reach_of(&axes[i][0]), columns = reach_of(&axes[i][1]);
        request.rows = i ? joined(request.rows, rows) : rows;
        request.columns = i ? joined(request.columns, columns) : columns;
    }

    Region region = {picture->data, {0, header.height}, {0, header.width}, (size_t)header.width * painter->channels};
    if (picture->is_file && !decode_jpeg(picture->data, picture->size, &request, &painter->pixels, &region))
        return NOT_DECODED;
    for (size_t i = 0; i < count; i++) {
        Target target = target_in(painter, images + (ptrdiff_t)i * image_step, &windows[i], header.orientation);
        if (!resize(painter, &region, &axes[i][0], &axes[i][1], target)) return NO_MEMORY;
    }
    return PAINTED;
}

void release_painter(Painter *painter) {
    Scratch all[] = {painter->pixels, painter->down, painter->along, painter->lines, painter->rows, painter->axes};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) free(all[i].data);
}
