/* A whole training step in float32, which whole_step.py calls. It follows kernel.c.

   The weights are kept in panels of a few outputs, and each thread has the same panels at every step, so they stay in
   its cache. Adam takes each tile of the gradient as soon as that is made. No sum depends on the number of threads. */

#include <omp.h>
#include <string.h>

enum { ROWS = 6, VECTORS = LANES / 4, PANEL = VECTORS * LANES }; /* a tile, which fills the registers */
const int64_t tile_shape[] = {ROWS, PANEL};

/* Its arrays are padded with zeros to whole tiles. */
typedef struct {
    int64_t rows, labelled, width, inputs, panels, classes; /* `inputs` is the rows' `width` with its padding */
    int64_t x_stride, z_stride, dots_stride;
    float *weights, *means, *squares; /* [panels, inputs, PANEL] */
    float *text;                      /* [panels, classes, PANEL] */
    float *text_by_class;             /* [panels of classes, outputs, PANEL] */
    float *x, *z, *dots;              /* [rows, stride] */
    float *z_gradient;                /* [threads, rows, PANEL] */
} workspace;

/* Write a tile of A B. Entry (i, k) of A is a[i * down + k * across], and B is a [depth, PANEL] panel, of which the
   first `vectors` count. If `soon` is given, prefetch the three tiles that it points to. */
static inline __attribute__((always_inline)) void multiply(
    int vectors, int64_t depth, const float *a, int64_t down, int64_t across, const float *b, float *out,
    int64_t stride, const float *const *soon
) {
    vector sums[ROWS][VECTORS] = {0};
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; k++, a += across, b += PANEL) {
        if (soon && k < ROWS * PANEL / 4) /* gcc splits the loop here, but not if k is multiplied */
            for (int i = 0; i < 3; i++) __builtin_prefetch(soon[i] + 4 * k);
#pragma GCC unroll 6
        for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
            for (int j = 0; j < vectors; j++) sums[i][j] += a[i * down] * ((const vector *)b)[j];
    }
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
        for (int j = 0; j < vectors; j++) ((vector *)(out + i * stride))[j] = sums[i][j];
}

/* z = W x, for one panel of outputs. */
static void adapt(const workspace *w, int64_t panel) {
    const float *weights = w->weights + panel * w->inputs * PANEL;
    for (int64_t top = 0; top < w->rows; top += ROWS) {
        float *z = w->z + top * w->z_stride + panel * PANEL;
        multiply(VECTORS, w->width, w->x + top * w->x_stride, w->x_stride, 1, weights, z, w->z_stride, 0);
    }
}

/* The dots of some rows of z with a panel of classes. The last may be half empty. */
static void compare(const workspace *w, int64_t top, int64_t first_class) {
    int64_t outputs = w->panels * PANEL;
    const float *z = w->z + top * w->z_stride, *text = w->text_by_class + first_class * outputs;
    float *dots = w->dots + top * w->dots_stride + first_class;
    if (w->classes - first_class > PANEL / 2)
        multiply(VECTORS, outputs, z, w->z_stride, 1, text, dots, w->dots_stride, 0);
    else
        multiply(VECTORS / 2, outputs, z, w->z_stride, 1, text, dots, w->dots_stride, 0);
}

/* The gradient in one panel of z, then in its weights, and Adam's step. */
static void descend(const workspace *w, int64_t panel, adam_factors factors) {
    float *z_gradient = w->z_gradient + omp_get_thread_num() * (w->rows + ROWS) * PANEL;
    const float *text = w->text + panel * w->classes * PANEL, *z = w->z + panel * PANEL;
    for (int64_t top = 0; top < w->rows; top += ROWS) {
        const float *dots = w->dots + top * w->dots_stride;
        multiply(VECTORS, w->classes, dots, w->dots_stride, 1, text, z_gradient + top * PANEL, PANEL, 0);
    }
    for (int64_t row = 0; row < w->rows; row++)
        for (int i = 0; i < PANEL; i++) z_gradient[row * PANEL + i] += z[row * w->z_stride + i];

    for (int64_t top = 0, at = panel * w->inputs * PANEL; top < w->inputs; top += ROWS, at += ROWS * PANEL) {
        vector gradient[ROWS * VECTORS];
        const float *soon[] = {w->means + at, w->squares + at, w->weights + at};
        multiply(VECTORS, w->rows, w->x + top, 1, w->x_stride, z_gradient, (float *)gradient, PANEL, soon);
        update(ROWS * PANEL, factors, (float *)gradient, w->means + at, w->squares + at, w->weights + at, 0);
    }
}

/* Take step number `step` on these `places` of the table. The rest is as for `gradients`. */
int whole_step(
    const workspace *w, int64_t threads, int64_t step, float lr, float scale, float margin, const float *table,
    const int64_t *places, const int64_t *labels, const int64_t *pairs, const float *fractions, float *losses
) {
    int failed = 0;
    adam_factors factors = factors_at(step, lr);
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
#pragma omp for schedule(static)
        for (int64_t row = 0; row < w->rows; row++)
            memcpy(w->x + row * w->x_stride, table + places[row] * w->width, w->width * sizeof(float));
#pragma omp for schedule(static)
        for (int64_t panel = 0; panel < w->panels; panel++) adapt(w, panel);

        /* These loops give a thread the same rows, so it need not wait between them. */
        for (int64_t first_class = 0; first_class < w->classes; first_class += PANEL)
#pragma omp for schedule(static) nowait
            for (int64_t top = 0; top < w->rows; top += ROWS) compare(w, top, first_class);
#pragma omp for schedule(static)
        for (int64_t top = 0; top < w->rows; top += ROWS)
            for (int64_t row = top; row < top + ROWS && row < w->rows; row++) {
                float scratch[2 * w->classes];
                failed |= gradients(
                    1, row < w->labelled, w->panels * PANEL, w->classes, scale, margin, w->z + row * w->z_stride,
                    w->dots + row * w->dots_stride, labels + row, pairs + 2 * (row - w->labelled), fractions + row,
                    scratch, losses + row
                );
            }
#pragma omp for schedule(static) nowait
        for (int64_t panel = 0; panel < w->panels; panel++) descend(w, panel, factors);
    }
    return failed;
}
