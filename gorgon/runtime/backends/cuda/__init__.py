"""Runs a library on an NVIDIA GPU, through the driver alone."""
