/* The inner loops of resize.c for x86-64 processors with AVX2. `madd` weighs two neighbours and adds them at once. */
#include <string.h>

#include "kernel.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

/* Two neighbouring weights, repeated through a vector. */
AVX2 static inline __m256i weight_pair(const int16_t *weights) {
    int32_t pair;
    memcpy(&pair, weights, sizeof pair);
    return _mm256_set1_epi32(pair);
}

AVX2 static inline __m256i add_weighted(__m256i sums, __m256i neighbours, __m256i pair) {
    return _mm256_add_epi32(sums, _mm256_madd_epi16(neighbours, pair));
}

AVX2 static inline __m256i as_words(__m256i first, __m256i second) {
    return _mm256_packs_epi32(_mm256_srai_epi32(first, WEIGHT_BITS), _mm256_srai_epi32(second, WEIGHT_BITS));
}

AVX2 static inline void down_taps(const uint8_t *const *restrict rows, const int16_t *restrict weights, int taps,
                                  size_t size, uint8_t *restrict line) {
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (WEIGHT_BITS - 1));
    for (size_t next = 0; next < size; next += 32) {
        size_t at = next + 32 <= size ? next : size - 32; /* The last stretch overlaps the one before */
        __m256i a = half, b = half, c = half, d = half;
        for (int k = 0; k < taps; k += 2) {
            __m256i pair = weight_pair(weights + k);
            __m256i upper = _mm256_loadu_si256((const __m256i *)(rows[k] + at));
            __m256i lower = _mm256_loadu_si256((const __m256i *)(rows[k + 1] + at));
            __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
            a = add_weighted(a, _mm256_unpacklo_epi8(left, zero), pair);
            b = add_weighted(b, _mm256_unpackhi_epi8(left, zero), pair);
            c = add_weighted(c, _mm256_unpacklo_epi8(right, zero), pair);
            d = add_weighted(d, _mm256_unpackhi_epi8(right, zero), pair);
        }
        _mm256_storeu_si256((__m256i *)(line + at), _mm256_packus_epi16(as_words(a, b), as_words(c, d)));
    }
}

/* The compiler unrolls the loops for the usual numbers of taps, and keeps their weights in registers. */
AVX2 static void down_avx2(const uint8_t *const *rows, const int16_t *weights, int taps, size_t size, uint8_t *line) {
    if (size < 32) plain_loops.down(rows, weights, taps, size, line);
    else if (taps == 2) down_taps(rows, weights, 2, size, line);
    else if (taps == 4) down_taps(rows, weights, 4, size, line);
    else down_taps(rows, weights, taps, size, line);
}

/* Two neighbouring pixels of each of two lines, as the words r r g g b b 0 0 in each half of a vector. */
AVX2 static inline __m256i pixel_pairs(const uint8_t *first, const uint8_t *second) {
    const __m128i order = _mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1);
    __m256i bytes = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)first));
    bytes = _mm256_inserti128_si256(bytes, _mm_loadu_si128((const __m128i *)second), 1);
    return _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order));
}

/* The fourth byte is written over by the next pixel, or falls in the slack. */
static inline void put_pixel(uint8_t *place, int32_t pixel) { memcpy(place, &pixel, sizeof pixel); }

AVX2 static inline void along_taps(uint8_t *const *lines, const Filter *filter, int taps, uint8_t *const *results) {
    /* Local copies, which the compiler knows that no store changes. */
    const uint8_t *in0 = lines[0], *in1 = lines[1], *in2 = lines[2], *in3 = lines[3];
    uint8_t *out0 = results[0], *out1 = results[1], *out2 = results[2], *out3 = results[3];
    const Filter own = *filter;
    const int16_t *weights = own.weights;
    for (size_t x = 0; x < (size_t)own.count; x++) {
        __m256i upper = _mm256_set1_epi32(1 << (WEIGHT_BITS - 1)), lower = upper;
        size_t at = (size_t)own.first[x] * 3;
        for (int k = 0; k < taps; k += 2, at += 6, weights += 2) {
            __m256i pair = weight_pair(weights);
            upper = add_weighted(upper, pixel_pairs(in0 + at, in1 + at), pair);
            lower = add_weighted(lower, pixel_pairs(in2 + at, in3 + at), pair);
        }
        __m256i words = as_words(upper, lower), pixels = _mm256_packus_epi16(words, words);
        __m128i even = _mm256_castsi256_si128(pixels), odd = _mm256_extracti128_si256(pixels, 1);
        put_pixel(out0 + 3 * x, _mm_cvtsi128_si32(even));
        put_pixel(out1 + 3 * x, _mm_cvtsi128_si32(odd));
        put_pixel(out2 + 3 * x, _mm_extract_epi32(even, 1));
        put_pixel(out3 + 3 * x, _mm_extract_epi32(odd, 1));
    }
}

AVX2 static void along_avx2(uint8_t *const *lines, const Filter *filter, int channels, uint8_t *const *results) {
    if (channels != 3) plain_loops.along(lines, filter, channels, results);
    else if (filter->taps == 2) along_taps(lines, filter, 2, results);
    else if (filter->taps == 4) along_taps(lines, filter, 4, results);
    else if (filter->taps == 6) along_taps(lines, filter, 6, results);
    else along_taps(lines, filter, filter->taps, results);
}

const Loops *fastest_loops(void) {
    static const Loops avx2_loops = {down_avx2, along_avx2};
    return __builtin_cpu_supports("avx2") ? &avx2_loops : &plain_loops;
}

#else

const Loops *fastest_loops(void) { return &plain_loops; }

#endif
