"""TIR kernels. Each is one algorithm; what differs between instruction sets lives in `cpu`."""
