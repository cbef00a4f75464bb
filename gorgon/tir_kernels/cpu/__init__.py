"""Kernels for CPUs. What differs between instruction sets lives in `isa`."""
