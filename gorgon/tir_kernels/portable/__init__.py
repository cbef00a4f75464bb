"""Kernels that are written once, and built by any back end's builder."""
