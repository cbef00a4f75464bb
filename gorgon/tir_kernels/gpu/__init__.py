"""SIMT kernels for any GPU, in TIR's own thread bindings, barriers and shuffles.

A launch is a grid of blocks. A block's threads share memory, and its warps of 32 lanes exchange registers. A back end
subclasses `GpuBuilder` for its faster instructions, and adds the matmuls and attention to `GpuSchedules`.
"""
