/* All of a training step but its matrix products, in one pass over each array. kernel.py calls it.
   The arithmetic is that of `TorchSteps` in steps.py. A `number` is what the products take; all else is float32. */

#ifdef BFLOAT16
typedef uint16_t number;
static inline float widened(number x) { return (word){.bits = (uint32_t)x << 16}.value; }
static inline number rounded(float x) {
    uint32_t bits = (word){x}.bits;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; /* to the nearest, and a tie to the even one */
}
#else
typedef float number;
static inline float widened(number x) { return x; }
static inline number rounded(float x) { return x; }
#endif

/* Eq. 2 for one row: return its part of the loss, and write its gradient in the cosines. */
static float cross_entropy(
    int64_t classes, const float *restrict cosines, int64_t label, float fraction, float scale, float *restrict gradient
) {
    float top = cosines[label], total = 0;
#pragma omp simd reduction(max : top)
    for (int64_t c = 0; c < classes; c++) top = cosines[c] > top ? cosines[c] : top;
#pragma omp simd reduction(+ : total)
    for (int64_t c = 0; c < classes; c++) total += gradient[c] = exponential(scale * (cosines[c] - top));
    gradient[label] -= total;
    for (int64_t c = 0; c < classes; c++) gradient[c] *= fraction * scale / total;
    return fraction * (logf(total) + scale * (top - cosines[label]));
}

/* Eq. 5 for one row, likewise. */
static float cosine_hinge(
    int64_t classes, const float *cosines, int64_t old, int64_t new, float fraction, float margin, float *gradient
) {
    float excess = margin - cosines[old] + cosines[new], active = excess > 0 ? fraction : 0;
    for (int64_t c = 0; c < classes; c++) gradient[c] = 0;
    gradient[old] -= active;
    gradient[new] += active;
    return active * excess;
}

/* Write each row's part of the loss, and change z = W x and its `dots` with the text in place, so that
   z + dots @ text is the gradient in z. The first `labelled` rows have labels, and the others pairs.
   `scratch` holds two rows of classes. Return 1 if a class is out of range. */
int gradients(
    int64_t rows, int64_t labelled, int64_t width, int64_t classes, float scale, float margin, number *restrict z,
    number *restrict dots, const int64_t *labels, const int64_t *pairs, const float *fractions,
    float *restrict scratch, float *losses
) {
    for (int64_t row = 0; row < rows; row++, z += width, dots += classes) {
        float square = 0, radial = 0, *cosines = scratch, *gradient = scratch + classes;
#pragma omp simd reduction(+ : square)
        for (int64_t i = 0; i < width; i++) square += widened(z[i]) * widened(z[i]);
        float inverse = square < 1e-24f ? 1e12f : 1 / sqrtf(square);
        for (int64_t c = 0; c < classes; c++) cosines[c] = widened(dots[c]) * inverse;

        if (row < labelled) {
            if (labels[row] < 0 || labels[row] >= classes) return 1;
            losses[row] = cross_entropy(classes, cosines, labels[row], fractions[row], scale, gradient);
        } else {
            int64_t old = *pairs++, new = *pairs++;
            if (old < 0 || old >= classes || new < 0 || new >= classes) return 1;
            losses[row] = cosine_hinge(classes, cosines, old, new, fractions[row], margin, gradient);
        }

        /* d cos(z, t) / dz = (t - cos(z, t) z / |z|) / |z| */
#pragma omp simd reduction(+ : radial)
        for (int64_t c = 0; c < classes; c++) radial -= gradient[c] * cosines[c];
        for (int64_t c = 0; c < classes; c++) dots[c] = rounded(gradient[c] * inverse);
        for (int64_t i = 0; i < width; i++) z[i] = rounded(widened(z[i]) * (radial * inverse * inverse));
    }
    return 0;
}

typedef struct { float rate, unbias; } adam_factors;

static adam_factors factors_at(int64_t step, float lr) {
    return (adam_factors){lr / (1 - pow(0.9, step)), 1 / sqrt(1 - pow(0.999, step))};
}

/* Adam with torch's defaults. In bfloat16, `copy` gets the weights for the next product. */
static inline void update(
    int64_t size, adam_factors factors, const number *restrict gradient, float *restrict means, float *restrict squares,
    float *restrict weights, number *restrict copy
) {
    for (int64_t i = 0; i < size; i++) {
        float g = widened(gradient[i]);
        means[i] += 0.1f * (g - means[i]);
        squares[i] = 0.999f * squares[i] + 0.001f * g * g;
        weights[i] -= factors.rate * means[i] / (sqrtf(squares[i]) * factors.unbias + 1e-8f);
#ifdef BFLOAT16
        copy[i] = rounded(weights[i]);
#endif
    }
}

void adam(
    int64_t size, int64_t step, float lr, const number *gradient, float *means, float *squares, float *weights,
    number *copy
) {
    update(size, factors_at(step, lr), gradient, means, squares, weights, copy);
}
