/* The weights of an antialiased resize: the filter widens as the picture shrinks, so fine detail averages out. */
#include <math.h>
#include <string.h>

#include "kernel.h"

/* A triangle, or the Catmull-Rom cubic. */
static double weight_at(double distance, bool cubic) {
    double x = fabs(distance);
    if (x >= (cubic ? 2 : 1)) return 0;
    if (!cubic) return 1 - x;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2;
}

static double widening(const Axis *axis) { return axis->length > axis->count ? axis->length / axis->count : 1; }

static double radius_of(const Axis *axis) { return widening(axis) * (axis->cubic ? 2 : 1); }

static double centre_of(const Axis *axis, int i) { return axis->start + (i + 0.5) * (axis->length / axis->count); }

static int clamp(double value, int low, int high) { return value < low ? low : value > high ? high : (int)value; }

/* The source pixels whose centres lie under the filter at `centre`. There is at least one. */
static Span under_filter(const Axis *axis, double centre, double radius) {
    int start = clamp(centre - radius + 0.5, axis->limits.start, axis->limits.stop - 1);
    return (Span){start, clamp(centre + radius + 0.5, start + 1, axis->limits.stop)};
}

Span reach_of(const Axis *axis) {
    double radius = radius_of(axis);
    return (Span){under_filter(axis, centre_of(axis, 0), radius).start,
                  under_filter(axis, centre_of(axis, axis->count - 1), radius).stop};
}

/* The running total is what is rounded, so the weights add up to exactly 1 and a flat colour stays as it is. */
static void fill_weights(Span span, double centre, double per_pixel, bool cubic, int16_t *weights) {
    double total = 0, so_far = 0;
    for (int x = span.start; x < span.stop; x++) total += weight_at((x + 0.5 - centre) * per_pixel, cubic);
    double scale = total > 0 ? (1 << WEIGHT_BITS) / total : 0;
    int given = 0;
    for (int x = span.start; x < span.stop - 1; x++) {
        so_far += weight_at((x + 0.5 - centre) * per_pixel, cubic);
        int due = (int)(so_far * scale + 0.5);
        *weights++ = (int16_t)(due - given);
        given = due;
    }
    *weights = (int16_t)((1 << WEIGHT_BITS) - given);
}

bool make_filter(const Axis *axis, Scratch *scratch, Filter *filter) {
    double radius = radius_of(axis), per_pixel = 1 / widening(axis);
    int taps = 1, origin = reach_of(axis).start;
    for (int i = 0; i < axis->count; i++) {
        Span span = under_filter(axis, centre_of(axis, i), radius);
        if (span.stop - span.start > taps) taps = span.stop - span.start;
    }
    taps += taps % 2;

    size_t size = (size_t)axis->count * (sizeof(int) + taps * sizeof(int16_t));
    int *room = reserve(scratch, size);
    if (!room) return false;
    memset(room, 0, size);
    *filter = (Filter){axis->count, taps, room, (int16_t *)(room + axis->count)};
    for (int i = 0; i < axis->count; i++) {
        double centre = centre_of(axis, i);
        Span span = under_filter(axis, centre, radius);
        filter->first[i] = span.start - origin;
        fill_weights(span, centre, per_pixel, axis->cubic, filter->weights + (size_t)i * taps);
    }
    return true;
}
