"""The benchmarks of the CUDA back end. See `__main__.py`."""
