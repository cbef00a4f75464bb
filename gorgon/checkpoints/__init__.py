"""Finds, reads and converts checkpoints. It needs no TVM."""
