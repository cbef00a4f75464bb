"""The language that kernels are written in: a builder of scheduled TIR, and vector maths."""
