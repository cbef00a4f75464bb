"""What is particular to the CPU's kernels: canaries, layouts, bit-exact invariance, and every instruction set."""
