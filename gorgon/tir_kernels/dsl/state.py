"""A kernel's view of the loop's state."""

from gorgon.formats.state import Capacity, tensors
from gorgon.tir_kernels.dsl.builder import Array, Builder


class State:
    """Makes each of those tensors a parameter of the kernel when it is first named."""

    def __init__(self, k: Builder, capacity: Capacity) -> None:
        self.capacity = capacity
        self._builder, self._tensors = k, tensors(capacity)

    def __getattr__(self, name: str) -> Array:
        array = self._builder.tensor(name, *self._tensors[name])
        setattr(self, name, array)
        return array
