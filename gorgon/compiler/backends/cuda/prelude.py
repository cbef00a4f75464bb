"""What the generated kernels need ahead of them. TVM's own prelude includes headers, which NVRTC alone lacks."""

from collections.abc import Collection

from gorgon.errors import GorgonError
from gorgon.tir_kernels.cuda import ptx

# All that follows this line of a source is plain C++, given CUDA's built-ins and the functions of `ptx`.
END_OF_ASSEMBLY = "// End of the inline assembly.\n"

_NAMES = """\
#define int64_t long long
#define uint64_t unsigned long long
#define uint unsigned int
#define ushort unsigned short
#define uchar unsigned char
#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fffffff)
#define CUDART_INF ((double)CUDART_INF_F)
#define CUDART_NAN ((double)CUDART_NAN_F)
"""

# Before CUDA 13.4, ptxas may drop the cache policy of a cp.async, which then is an illegal instruction.
_WORKAROUNDS = """\
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1304
#define ptx_copy_once_async ptx_copy_async
#endif
"""

# Only the fallback has float16 values of its own. It computes with them in float32, and rounds each result.
_HALF = """\
struct half {
  ushort bits;
  half() = default;
  __device__ half(float value) { int pair; ptx_to_halves(pair, value, 0.0f); bits = pair; }
  __device__ operator float() const { float value; ptx_from_half(value, bits); return value; }
};
#define __float2half_rn half
__device__ inline half operator+(half a, half b) { return (float)a + (float)b; }
__device__ inline half operator-(half a, half b) { return (float)a - (float)b; }
__device__ inline half operator*(half a, half b) { return (float)a * (float)b; }
__device__ inline half operator/(half a, half b) { return (float)a / (float)b; }
__device__ inline half max(half a, half b) { return max((float)a, (float)b); }
__device__ inline half min(half a, half b) { return min((float)a, (float)b); }
"""

# By the tags with which TVM asks for parts of its prelude.
_OPTIONAL_PARTS = {"fp16": _HALF, "math_constants": "", "warp_shuffle": ""}


def prelude(tags: Collection[str]) -> str:
    if unknown := sorted(set(tags) - _OPTIONAL_PARTS.keys()):
        raise GorgonError(
            f"the model computes in {', '.join(unknown)}, which Gorgon's CUDA kernels lack; use float32 or float16"
        )
    assembly = "".join(f"{instruction.definition}\n" for instruction in ptx.INSTRUCTIONS)
    return "".join([assembly, END_OF_ASSEMBLY, _NAMES, _WORKAROUNDS, *(_OPTIONAL_PARTS[tag] for tag in sorted(tags))])
