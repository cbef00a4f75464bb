"""Benchmarks. Run them from the repository root, such as `python -m benchmarks.tables`, with nothing else running."""

import os

os.environ.setdefault("GORGON_DEVICE", "cpu")  # the peers run there; `benchmarks.gpu` asks for its device by name
