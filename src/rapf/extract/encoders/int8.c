/* The passes of int8.py over a layer's inputs and outputs, each of which would be several in torch. */

#ifdef __clang__
#define __builtin_shuffle __builtin_shufflevector
#endif

typedef int32_t indices __attribute__((vector_size(4 * LANES)));

/* Multiply a vector by its Hadamard matrix: by the sums and differences of lanes that are 1, 2, 4 ... apart. */
static inline vector turned(vector x) {
    indices lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
#pragma GCC unroll 4
    for (int apart = 1; apart < LANES; apart *= 2) {
        vector signs = __builtin_convertvector(((lanes & apart) != 0) | 1, vector);
        x = __builtin_shuffle(x, lanes ^ apart) + signs * x;
    }
    return x;
}

/* Multiply each `block` of a row's vectors by its Hadamard matrix: within vectors, by quarters, and last by halves. */
static void turn(int64_t size, int64_t block, vector *row) {
    for (int64_t i = 0; i < size; i++) row[i] = turned(row[i]);
    int64_t part = 1;
    for (; 4 * part <= block; part *= 4)
        for (vector *first = row; first < row + size; first += 4 * part)
            for (vector *x = first; x < first + part; x++) {
                vector a = x[0] + x[part], b = x[0] - x[part];
                vector c = x[2 * part] + x[3 * part], d = x[2 * part] - x[3 * part];
                x[0] = a + c, x[part] = b + d, x[2 * part] = a - c, x[3 * part] = b - d;
            }
    for (vector *first = row; part < block && first < row + size; first += block)
        for (vector *x = first; x < first + part; x++) {
            vector a = x[0], b = x[part];
            x[0] = a + b, x[part] = a - b;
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

/* Write the `codes` and `scales` of each image's tokens, and again those of its few rows: the mean patch, and the
   first `special` tokens. `means` has a row for the patches, and one for each of those tokens. */
void round_tokens(
    int64_t images, int64_t tokens, int64_t width, int64_t special, int64_t block, const float *restrict x,
    const float *restrict means, const float *restrict gain, uint8_t *restrict codes, float *restrict scales,
    uint8_t *restrict few_codes, float *restrict few_scales
) {
    _Alignas(64) float row[width], total[width];
    for (int64_t image = 0; image < images; image++, few_codes += (1 + special) * width, few_scales += 1 + special) {
        for (int64_t i = 0; i < width; i++) total[i] = 0;
        for (int64_t token = 0; token < tokens; token++, x += width, codes += width) {
            const float *mean = means + width * (token < special ? 1 + token : 0);
            for (int64_t i = 0; i < width; i++) row[i] = (x[i] - mean[i]) * gain[i];
            turn(width / LANES, block / LANES, (vector *)row);
            *scales++ = round_row(width, row, codes);
            if (token < special)
                few_scales[1 + token] = round_row(width, row, few_codes + (1 + token) * width);
            else
                for (int64_t i = 0; i < width; i++) total[i] += row[i];
        }
        few_scales[0] = round_row(width, total, few_codes) / (tokens - special);
    }
}

/* Turn the products `y` of the tokens' codes into the layer's outputs. `lost` has the products of the few rows. */
void scale_tokens(
    int64_t images, int64_t tokens, int64_t outputs, int64_t special, const float *restrict biases,
    const float *restrict scales, const float *restrict few_scales, const float *restrict lost, float *restrict y
) {
    for (int64_t image = 0; image < images; image++, lost += (1 + special) * outputs, few_scales += 1 + special)
        for (int64_t token = 0; token < tokens; token++, y += outputs, scales++) {
            int64_t row = token < special ? 1 + token : 0;
            for (int64_t i = 0; i < outputs; i++)
                y[i] = y[i] * *scales + (biases[row * outputs + i] + lost[row * outputs + i] * few_scales[row]);
        }
}
