/* `Int8Linear._rounded` of int8.py, in one pass over each token. */

static const float H8[8][8] = {
    {1, 1, 1, 1, 1, 1, 1, 1},     {1, -1, 1, -1, 1, -1, 1, -1}, {1, 1, -1, -1, 1, 1, -1, -1}, {1, -1, -1, 1, 1, -1, -1, 1},
    {1, 1, 1, 1, -1, -1, -1, -1}, {1, -1, 1, -1, -1, 1, -1, 1}, {1, 1, -1, -1, -1, -1, 1, 1}, {1, -1, -1, 1, -1, 1, 1, -1},
};

/* Multiply each `block` of channels by its Hadamard matrix: by H8, and then by sums and differences of halves. */
static void turn(int64_t width, int64_t block, const float *restrict x, float *restrict turned) {
    for (int64_t start = 0; start < width; start += 8)
#pragma omp simd
        for (int i = 0; i < 8; i++) {
            float sum = x[start];
            for (int k = 1; k < 8; k++) sum += x[start + k] * H8[k][i];
            turned[start + i] = sum;
        }
    for (int64_t half = 8; half < block; half *= 2)
        for (float *low = turned; low < turned + width; low += 2 * half)
            for (float *at = low; at < low + half; at += 8)
#pragma omp simd
                for (int i = 0; i < 8; i++) {
                    float a = at[i], b = at[half + i];
                    at[i] = a + b, at[half + i] = a - b;
                }
}

/* Write one row's codes, and return the scale that they count in. */
static float round_row(int64_t width, const float *restrict row, uint8_t *restrict codes) {
    int32_t most = 0; /* without their signs, floats order as their bits do, and NaN is the largest */
    for (int64_t i = 0; i < width; i++) {
        int32_t size = (word){row[i]}.bits & 0x7fffffff;
        most = size > most ? size : most;
    }
    float scale = (word){.bits = most}.value / 127 + 1e-30f, inverse = 1 / scale;
    for (int64_t i = 0; i < width; i++) codes[i] = (int32_t)(row[i] * inverse + 128.5f);
    return scale;
}

/* Write the `codes` and `scales` of the mean patch, and then of each token. `means` has a row for the patches, and
   one for each of the first `special` tokens. `scratch` is three rows of zeros. */
void round_tokens(
    int64_t tokens, int64_t width, int64_t special, int64_t block, const float *restrict x, const float *restrict means,
    const float *restrict gain, float *restrict scratch, uint8_t *restrict codes, float *restrict scales
) {
    float *even = scratch, *turned = scratch + width, *total = scratch + 2 * width;
    for (int64_t token = 0; token < tokens; token++, x += width) {
        const float *mean = means + width * (token < special ? 1 + token : 0);
        for (int64_t i = 0; i < width; i++) even[i] = (x[i] - mean[i]) * gain[i];
        turn(width, block, even, turned);
        scales[1 + token] = round_row(width, turned, codes + (1 + token) * width);
        if (token >= special)
            for (int64_t i = 0; i < width; i++) total[i] += turned[i];
    }
    scales[0] = round_row(width, total, codes) / (tokens - special);
}
