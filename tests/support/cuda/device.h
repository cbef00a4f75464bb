// What generated kernels need in order to run on a CPU, with a fiber for each thread.
// Background copies and products happen as late as the hardware might do them, so that a missing wait shows.
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "fibers.h"

#define __global__
#define __device__
#define __shared__ static  // blocks run one at a time
#define __launch_bounds__(...)
#define alignas(bytes) __attribute__((aligned(16)))
#define threadIdx (Coordinates{self->index})

// A misaligned vector faults on a GPU, and here through -fsanitize=alignment.
#define VECTORS(T)                                                    \
    struct __attribute__((aligned(8))) T##2 { T x, y; };              \
    struct __attribute__((aligned(16))) T##4 { T x, y, z, w; };       \
    inline T##2 make_##T##2(T x, T y) { return {x, y}; }              \
    inline T##4 make_##T##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(int)
VECTORS(float)

using std::fma;
inline float max(float a, float b) { return fmaxf(a, b); }
inline float min(float a, float b) { return fminf(a, b); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline int max(int a, int b) { return a > b ? a : b; }
inline int min(int a, int b) { return a < b ? a : b; }
inline long long max(long long a, long long b) { return a > b ? a : b; }
inline long long min(long long a, long long b) { return a < b ? a : b; }
inline float __int_as_float(int word) { return __builtin_bit_cast(float, word); }

inline int atomicAdd(int* place, int value) { return (*place += value) - value; }
inline int atomicExch(int* place, int value) { int old = *place; *place = value; return old; }
inline uint __cvta_generic_to_shared(const void* place) { return (const char*)place - shared_pool; }

// Only shuffles of the whole warp are emulated.
template <class T> T __shfl_sync(uint lanes, T value, int lane, int width) {
    if (lanes != 0xFFFFFFFF || width != 32) __builtin_trap();
    memcpy(&value, post(&value, sizeof value)[lane & 31], sizeof value);
    return value;
}
template <class T> T __shfl_xor_sync(uint lanes, T value, int mask, int width) {
    return __shfl_sync(lanes, value, self->index ^ mask, width);
}

inline int pair_of(float low, float high) { return _cvtss_sh(low, 0) | (uint)_cvtss_sh(high, 0) << 16; }
inline void ptx_to_halves(int& out, float low, float high) { out = pair_of(low, high); }
inline void ptx_from_half(float& out, int word) { out = half_of(word, 0); }
inline int scale_halves(int pair, float scale) { return pair_of(half_of(pair, 0) * scale, half_of(pair, 1) * scale); }
inline void ptx_scale_halves_0(int& out, int pair, int scales) { out = scale_halves(pair, half_of(scales, 0)); }
inline void ptx_scale_halves_1(int& out, int pair, int scales) { out = scale_halves(pair, half_of(scales, 1)); }
inline void ptx_fma_halves(int& out, int a, int b, int c) {
    out = pair_of(half_of(a, 0) * half_of(b, 0) + half_of(c, 0), half_of(a, 1) * half_of(b, 1) + half_of(c, 1));
}
inline void scale_and_offset_halves(int& out, int pair, float scale, float offset) {
    ptx_fma_halves(out, pair, pair_of(scale, scale), pair_of(offset, offset));
}
inline void ptx_scale_and_offset_halves_0(int& out, int pair, int scales, int offsets) {
    scale_and_offset_halves(out, pair, half_of(scales, 0), half_of(offsets, 0));
}
inline void ptx_scale_and_offset_halves_1(int& out, int pair, int scales, int offsets) {
    scale_and_offset_halves(out, pair, half_of(scales, 1), half_of(offsets, 1));
}
inline void ptx_hold_constant(int& out, int constant) { out = constant; }
inline void ptx_wrapping_add(int& out, int a, int b) { out = (uint)a + (uint)b; }
inline void ptx_wrapping_subtract(int& out, int a, int b) { out = (uint)a - (uint)b; }
inline void ptx_and_or(int& out, int a, int b, int c) { out = (a & b) | c; }
inline void ptx_permute(int& out, int a, int b, int order) {
    uint64_t bytes = (uint)a | (uint64_t)(uint)b << 32;
    out = 0;
    for (int i = 0; i < 4; i++) {
        int selector = order >> 4 * i;
        int8_t byte = bytes >> (selector & 7) * 8;
        out |= (uint)(uint8_t)(selector & 8 ? byte >> 7 : byte) << 8 * i;
    }
}
inline void ptx_exp2(float& out, float x) { out = exp2f(x); }
inline void ptx_reciprocal(float& out, float x) { out = 1 / x; }

inline void ptx_await_inputs() { self->awaited = true; }
inline void ptx_release_next() {}
inline void ptx_show_to_wgmma() {}
inline void ptx_begin_wgmma() {}
inline void ptx_fence_sum(float&) {}
inline void ptx_fence_operand(int) {}
inline void ptx_await_copies_0() { await_copies(0); }
inline void ptx_await_copies_1() { await_copies(1); }
inline void ptx_await_copies_2() { await_copies(2); }
inline void ptx_await_copies_3() { await_copies(3); }
inline void ptx_await_copies_4() { await_copies(4); }
inline void ptx_prefetch(const void* source, int bytes) {
    if ((uintptr_t)source % 16 || bytes % 16 || bytes <= 0) __builtin_trap();
    ((const volatile char*)source)[bytes - 1];
}
inline void ptx_await_wgmma_0() { await_wgmma(0); }
inline void ptx_await_wgmma_1() { await_wgmma(1); }

template <class... T> void wgmma(T&&... operands) {
    void* places[] = {&operands...};
    int sums = sizeof...(T) - 6, rest[6];
    for (int i = 0; i < 6; i++) rest[i] = *(int*)places[sums + i];
    start_wgmma((float**)places, sums, rest, (const int**)places + sums);
}
#define ptx_wgmma_64 wgmma
#define ptx_wgmma_128 wgmma
