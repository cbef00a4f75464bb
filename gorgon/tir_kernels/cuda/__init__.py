"""The kernels for NVIDIA GPUs. `schedules.py` says which stands in for each of the CPU's."""
