/* Runs one matmul of 32 outputs on zeros, for arm_instructions.py. Usage: PROGRAM BITS ROWS
 *
 * With GORGON it calls Gorgon's kernels. With GEMV4 and its like it calls llama.cpp's repacked ones as llama.cpp does,
 * and else its dot products. No rows stand for everything but the matmul. */
#include <stdint.h>
#include <stdlib.h>

enum { OUTPUTS = 32, MOST_ROWS = 128, Q8_BYTES = INPUTS / 32 * 34, Q4_BYTES = INPUTS / 32 * 18 };
static _Alignas(64) char weights[OUTPUTS * Q8_BYTES], inputs[2 * MOST_ROWS * Q8_BYTES];
static _Alignas(64) float result[MOST_ROWS * OUTPUTS];
static int bits, rows;

#if defined(GORGON)
#include "platform/thread_pool.h"

typedef int32_t Kernel(int64_t rows, void *x, void *weight, float *result);
Kernel matmul_q4, matmul_q8;

static int32_t call(void **tensors, const int32_t *sizes) {
    return (bits == 4 ? matmul_q4 : matmul_q8)(rows, inputs, weights, result);
}

static void multiply(void) { gorgon_pool_run(NULL, call, NULL, NULL); }

#elif defined(GEMV4)
typedef void Kernel(int inputs, float *result, size_t stride, const void *weight, const void *x, int rows, int outputs);
Kernel GEMV4, GEMM4, GEMV8, GEMM8;

static void multiply(void) {
    int whole = rows - rows % 4;
    if (whole) (bits == 4 ? GEMM4 : GEMM8)(INPUTS, result, OUTPUTS, weights, inputs, whole, OUTPUTS);
    Kernel *gemv = bits == 4 ? GEMV4 : GEMV8;
    for (int row = whole; row < rows; row++) {
        gemv(INPUTS, result + row * OUTPUTS, OUTPUTS, weights, inputs + row * Q8_BYTES, 1, OUTPUTS);
    }
}

#else
typedef void Kernel(int inputs, float *result, size_t, const void *weight, size_t, const void *x, size_t, int rows);
Kernel ggml_vec_dot_q4_0_q8_0, ggml_vec_dot_q8_0_q8_0;
float ggml_table_f32_f16[1 << 16];

static void multiply(void) {
    Kernel *dot = bits == 4 ? ggml_vec_dot_q4_0_q8_0 : ggml_vec_dot_q8_0_q8_0;
    for (int index = 0; index < rows * OUTPUTS; index++) {
        char *weight = weights + index % OUTPUTS * (bits == 4 ? Q4_BYTES : Q8_BYTES);
        dot(INPUTS, result + index, 0, weight, 0, inputs + index / OUTPUTS * Q8_BYTES, 0, 1);
    }
}
#endif

int main(int count, char **words) {
    bits = atoi(words[1]);
    rows = atoi(words[2]);
    multiply();
    return 0;
}
