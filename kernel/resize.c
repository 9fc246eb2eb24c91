/* Resizes a region: down the columns into a few lines, then along those lines, then into the batch. */
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

void *reserve(Scratch *scratch, size_t size) {
    if (size > scratch->size) {
        free(scratch->data);
        scratch->data = malloc(size);
        scratch->size = scratch->data ? size : 0;
    }
    return scratch->data;
}

static uint8_t rounded(int32_t sum) {
    sum += 1 << (WEIGHT_BITS - 1);
    return sum < 0 ? 0 : sum >= 256 << WEIGHT_BITS ? 255 : (uint8_t)(sum >> WEIGHT_BITS);
}

/* A stretch of sums is kept at a time, so that compilers can use whatever vectors the processor has. */
static void down_plain(const uint8_t *const *rows, const int16_t *weights, int taps, size_t size, uint8_t *line) {
    enum { STRETCH = 256 };
    for (size_t at = 0; at < size; at += STRETCH) {
        int32_t sums[STRETCH] = {0};
        size_t count = size - at < STRETCH ? size - at : STRETCH;
        for (int k = 0; k < taps; k++)
            for (size_t i = 0; i < count; i++) sums[i] += weights[k] * rows[k][at + i];
        for (size_t i = 0; i < count; i++) line[at + i] = rounded(sums[i]);
    }
}

static void along_plain(uint8_t *const *lines, const Filter *filter, int channels, uint8_t *const *results) {
    for (int x = 0; x < filter->count; x++) {
        const int16_t *weights = filter->weights + (size_t)x * filter->taps;
        for (int channel = 0; channel < channels; channel++) {
            int32_t sums[LINES] = {0};
            size_t at = (size_t)filter->first[x] * channels + channel;
            for (int k = 0; k < filter->taps; k++, at += channels)
                for (int i = 0; i < LINES; i++) sums[i] += weights[k] * lines[i][at];
            for (int i = 0; i < LINES; i++) results[i][(size_t)x * channels + channel] = rounded(sums[i]);
        }
    }
}

const Loops plain_loops = {down_plain, along_plain};

static void write_row(const uint8_t *result, int count, int channels, uint8_t *row, ptrdiff_t column_step) {
    if (column_step == channels) {
        memcpy(row, result, (size_t)count * channels);
        return;
    }
    for (ptrdiff_t x = 0; x < count; x++)
        for (int channel = 0; channel < channels; channel++) row[x * column_step + channel] = *result++;
}

bool resize(Painter *painter, const Region *region, const Axis *down, const Axis *along, Target target) {
    Filter vertical, horizontal;
    if (!make_filter(down, &painter->down, &vertical) || !make_filter(along, &painter->along, &horizontal))
        return false;
    int channels = painter->channels;
    Span rows = reach_of(down), columns = reach_of(along);
    const uint8_t *corner = region->data + (size_t)(rows.start - region->rows.start) * region->stride +
                            (size_t)(columns.start - region->columns.start) * channels;

    size_t size = (size_t)(columns.stop - columns.start) * channels;
    size_t line_room = size + (size_t)horizontal.taps * channels + SLACK;
    size_t result_room = (size_t)along->count * channels + SLACK;
    uint8_t *room = reserve(&painter->lines, LINES * (line_room + result_room));
    const uint8_t **tapped = reserve(&painter->rows, vertical.taps * sizeof *tapped);
    if (!room || !tapped) return false;
    memset(room, 0, LINES * line_room);
    uint8_t *lines[LINES], *results[LINES];
    for (int i = 0; i < LINES; i++) {
        lines[i] = room + i * line_room;
        results[i] = room + LINES * line_room + i * result_room;
    }

    int last_row = rows.stop - rows.start - 1;
    for (int y = 0; y < down->count; y += LINES) {
        int run = down->count - y < LINES ? down->count - y : LINES;
        for (int i = 0; i < run; i++) {
            const int16_t *weights = vertical.weights + (size_t)(y + i) * vertical.taps;
            int taps = vertical.taps;
            while (taps > 2 && !weights[taps - 1] && !weights[taps - 2]) taps -= 2;
            for (int k = 0, row = vertical.first[y + i]; k < taps; k++, row++)
                tapped[k] = corner + (size_t)(row < last_row ? row : last_row) * region->stride;
            painter->loops->down(tapped, weights, taps, size, lines[i]);
        }
        painter->loops->along(lines, &horizontal, channels, results);
        for (int i = 0; i < run; i++)
            write_row(results[i], along->count, channels, target.first + (y + i) * target.row_step, target.column_step);
    }
    return true;
}
