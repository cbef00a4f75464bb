"""Benchmarks. Run each as a module from the repository root, with nothing else running."""

import os

os.environ.setdefault("GORGON_DEVICE", "cpu")  # the peers run there; `benchmarks.gpu` asks for its device by name
