// The part of the emulated GPU that lives in the driver, and that kernels call.
#include <immintrin.h>

struct Thread {
    int index;
    bool awaited;
};
struct Coordinates {
    int x, y, z;
};
extern Thread* self;
extern Coordinates blockIdx;
extern char* shared_pool;

void __syncthreads();
void __syncwarp();
const int (*post(const void* value, int bytes))[8];  // gives what all lanes of the warp posted

void ptx_copy_async(const void* target, const void* source, int bytes);
void ptx_copy_word_async(const void* target, const void* source);
void ptx_commit_copies();
void await_copies(int pending);
void ptx_load_matrices(int& a, int& b, int& c, int& d, const void* row);
void ptx_load_transposed(int& a, int& b, int& c, int& d, const void* row);
void ptx_mma(float& a, float& b, float& c, float& d, int a0, int a1, int a2, int a3, int b0, int b1);
void start_wgmma(float** sums, int count, const int* operands, const int** registers);
void ptx_commit_wgmma();
void await_wgmma(int pending);

inline float half_of(int word, int high) { return _cvtsh_ss((unsigned)word >> 16 * high); }
