// Runs a block's threads as fibers on x86-64, and their collective instructions as the PTX manual defines them.
#include "fibers.h"

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

extern "C" void switch_stacks(void** from, void* to);
asm(".text\nswitch_stacks:\npush %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\npop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

Thread* self;
Coordinates blockIdx;
char* shared_pool;

namespace {
constexpr int STACK = 256 << 10, MOST_THREADS = 1024, MOST_ARGUMENTS = 64;
enum State { RUNNABLE, AT_WARP, AT_BLOCK, ENDED };
struct Copy { void* target; const void* source; int bytes, group; };
struct Product { float* sums[64]; int count, group, low, high; float left[2][16]; const int* registers[4]; };
struct Fiber : Thread {
    State state;
    void* stack;
    int posts, copy_group, product_group;
    std::deque<Copy> copies;
    std::deque<Product> products;
};
struct Warp { int waiting, board[2][32][8]; };

Fiber fibers[MOST_THREADS];
Warp warps[MOST_THREADS / 32];
int thread_count, at_block, ended, shared_bytes;
void *kernel, *caller;
const uint64_t* arguments;

Fiber& me() { return *(Fiber*)self; }

[[noreturn]] void fail(const char* fault) {
    fprintf(stderr, "emulated GPU: %s\n", fault);
    abort();
}

// A warp runs as far ahead of the others as its barriers allow, which exposes missing ones.
void pass_on() {
    Fiber& from = me();
    for (int step = 0; step < thread_count; step++) {
        int first = from.index & ~31;
        Fiber& next = fibers[step < 32 ? first + (from.index + 1 + step) % 32 : (first + step) % thread_count];
        if (next.state != RUNNABLE) continue;
        self = &next;
        if (&next != &from) switch_stacks(&from.stack, next.stack);
        return;
    }
    if (ended < thread_count) fail("threads wait at different barriers");
    switch_stacks(&from.stack, caller);
}

template <size_t... I> void call(std::index_sequence<I...>) { ((void (*)(...))kernel)(arguments[I]...); }

void run_thread() {
    call(std::make_index_sequence<MOST_ARGUMENTS>());
    me().state = ENDED, ended++;
    pass_on();
}

void check_shared(const void* place, int bytes) {
    long offset = (const char*)place - shared_pool;
    if (offset < 0 || offset + bytes > shared_bytes || offset % bytes) fail("a bad address in shared memory");
}

// `mma` and `wgmma` round alike, as they do on an H100. The products of halves are exact.
float sum_of_products(__m256 a, __m256 b, __m256 c, __m256 d) {
    __m256 terms = a * b + c * d;
    return (terms[0] + terms[1]) + (terms[2] + terms[3]) + ((terms[4] + terms[5]) + (terms[6] + terms[7]));
}

void read_left(const int (*board)[8], float left[2][16]) {
    int g = self->index % 32 / 4;
    for (int row = 0; row < 2; row++)
        for (int k = 0; k < 16; k++) left[row][k] = half_of(board[4 * g + k % 8 / 2][row + k / 8 * 2], k % 2);
}

void load_matrices(int* outputs[4], const void* row, bool transposed) {
    check_shared(row, 16);
    auto board = post(row, 16);
    int g = self->index % 32 / 4, t = self->index % 4;
    for (int m = 0; m < 4; m++) {
        auto element = [&](int line) { return (unsigned)board[8 * m + line][g / 2] >> g % 2 * 16 & 0xFFFF; };
        *outputs[m] = transposed ? element(2 * t) | element(2 * t + 1) << 16 : board[8 * m + g][t];
    }
}
}  // namespace

void __syncthreads() {
    me().state = AT_BLOCK;
    if (++at_block == thread_count)
        for (at_block = thread_count; at_block; ) fibers[--at_block].state = RUNNABLE;
    pass_on();
}

void __syncwarp() {
    Warp& warp = warps[self->index / 32];
    me().state = AT_WARP;
    if (++warp.waiting == 32)
        while (warp.waiting) fibers[(self->index & ~31) + --warp.waiting].state = RUNNABLE;
    pass_on();
}

const int (*post(const void* value, int bytes))[8] {
    auto board = warps[self->index / 32].board[me().posts++ & 1];
    memcpy(board[self->index % 32], value, bytes);
    __syncwarp();
    return board;
}

void ptx_copy_async(const void* target, const void* source, int bytes) {
    check_shared(target, 16);
    if (bytes && (uintptr_t)source % 16) fail("a misaligned copy");
    memset((void*)target, 0xFF, 16);
    me().copies.push_back({(void*)target, source, bytes, me().copy_group});
}

void ptx_copy_word_async(const void* target, const void* source) {
    check_shared(target, 4);
    memset((void*)target, 0xFF, 4);
    me().copies.push_back({(void*)target, source, 4, me().copy_group});
}

void ptx_commit_copies() { me().copy_group++; }

void await_copies(int pending) {
    for (auto& copies = me().copies; !copies.empty() && copies[0].group < me().copy_group - pending; copies.pop_front())
        copies[0].bytes ? memcpy(copies[0].target, copies[0].source, copies[0].bytes) : memset(copies[0].target, 0, 16);
}

void ptx_load_matrices(int& a, int& b, int& c, int& d, const void* row) {
    int* outputs[] = {&a, &b, &c, &d};
    load_matrices(outputs, row, false);
}

void ptx_load_transposed(int& a, int& b, int& c, int& d, const void* row) {
    int* outputs[] = {&a, &b, &c, &d};
    load_matrices(outputs, row, true);
}

void ptx_mma(float& a, float& b, float& c, float& d, int a0, int a1, int a2, int a3, int b0, int b1) {
    int own[] = {a0, a1, a2, a3, b0, b1}, g = self->index % 32 / 4, t = self->index % 4;
    auto board = post(own, sizeof own);
    auto line = [&](int first, int low, int high) {
        const int(*lanes)[8] = board + first;
        __m256i words = _mm256_setr_epi32(lanes[0][low], lanes[1][low], lanes[2][low], lanes[3][low], lanes[0][high],
                                          lanes[1][high], lanes[2][high], lanes[3][high]);
        struct { __m256 low, high; } halves = {_mm256_cvtph_ps(_mm256_castsi256_si128(words)),
                                               _mm256_cvtph_ps(_mm256_extracti128_si256(words, 1))};
        return halves;
    };
    float* sums[] = {&a, &b, &c, &d};
    for (int i = 0; i < 4; i++) {
        auto left = line(4 * g, i / 2, i / 2 + 2), right = line(4 * (2 * t + i % 2), 4, 5);
        *sums[i] += sum_of_products(left.low, right.low, left.high, right.high);
    }
}

void start_wgmma(float** sums, int count, const int* operands, const int** registers) {
    // The hardware reads these in the background. A loop that comes back to them has overwritten them meanwhile.
    for (const Product& running : me().products)
        if (running.registers[0] == registers[0]) fail("the registers of a wgmma were reused while it ran");
    Product product{{}, count, me().product_group, operands[4], operands[5]};
    memcpy(product.sums, sums, count * sizeof *sums);
    memcpy(product.registers, registers, sizeof product.registers);
    read_left(post(operands, 16), product.left);
    me().products.push_back(product);
}

void ptx_commit_wgmma() { me().product_group++; }

void await_wgmma(int pending) {
    for (auto& all = me().products; !all.empty() && all[0].group < me().product_group - pending; all.pop_front()) {
        Product& p = all[0];
        for (int i = 0; i < p.count; i++) {
            __m256 left[2], right[2];
            for (int chunk = 0; chunk < 2; chunk++) {
                int line = (p.low & 0x3FFF) + chunk * (p.low >> 16) + i / 4 * p.high + self->index % 4 * 2 + i % 2;
                check_shared(shared_pool + 16 * line, 16);
                right[chunk] = _mm256_cvtph_ps(*(__m128i*)(shared_pool + 16 * line));
                left[chunk] = _mm256_loadu_ps(p.left[i % 4 / 2] + 8 * chunk);
            }
            *p.sums[i] += sum_of_products(left[0], right[0], left[1], right[1]);
        }
    }
}

void run_grid(void* function, const unsigned* grid, int threads, int shared, bool overlaps, const uint64_t* values) {
    static char* stacks = (char*)aligned_alloc(4096, (size_t)MOST_THREADS * STACK);
    constexpr int MARGIN = 4096;
    shared_pool = (char*)aligned_alloc(128, shared + MARGIN);
    kernel = function, arguments = values, thread_count = threads, shared_bytes = shared;
    for (long block = (long)grid[0] * grid[1] * grid[2] - 1; block >= 0; block--) {
        blockIdx.x = block % grid[0];
        blockIdx.y = block / grid[0] % grid[1];
        blockIdx.z = block / grid[0] / grid[1];
        memset(shared_pool, 0xFF, shared + MARGIN);
        for (int index = 0; index < threads; index++) {
            Fiber& fiber = fibers[index];
            void** top = (void**)(stacks + (size_t)(index + 1) * STACK - index % 64 * 64) - 2;
            *top = (void*)run_thread;
            fiber.index = index, fiber.awaited = false, fiber.state = RUNNABLE, fiber.stack = top - 6;
            fiber.posts = fiber.copy_group = fiber.product_group = 0;
            fiber.copies.clear(), fiber.products.clear();
        }
        ended = 0, self = fibers;
        switch_stacks(&caller, fibers[0].stack);
        // A block without work may leave at once, but the first must wait, or the kernel could end before the last.
        if (overlaps && !block && !fibers[0].awaited) fail("a kernel did not wait for the one before it");
        for (int at = shared; at < shared + MARGIN; at++)
            if (shared_pool[at] != -1) fail("a write past the end of shared memory");
    }
    free(shared_pool);
}
