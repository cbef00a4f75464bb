"""A kernel's view of the loop's state."""

from typing import TYPE_CHECKING

from gorgon.formats.state import CAPABILITIES, tensors
from gorgon.tir_kernels.dsl.arrays import Array

if TYPE_CHECKING:
    from gorgon.tir_kernels.dsl.builder import Builder


class State:
    """Has an attribute for each tensor of `gorgon.formats.state`, which becomes a parameter when it is first named."""

    def __init__(self, builder: "Builder") -> None:
        self._builder = builder
        self._tensors = tensors(builder.capacity, CAPABILITIES)

    def __getattr__(self, name: str) -> Array:
        dtype, shape = self._tensors[name]
        array = self._builder.tensor(name, dtype, shape)
        setattr(self, name, array)
        return array
