"""What NVIDIA GPUs add to `gpu`: their own instructions, and the GEMMs and attention on tensor cores."""
