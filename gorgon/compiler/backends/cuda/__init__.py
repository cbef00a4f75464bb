"""From lowered TIR to machine code for NVIDIA GPUs."""
