"""Where the tensors of memory-planned Relax lie.

Parameters and results are the host's tensors, found by name. Planned storage becomes offsets into one more of them,
the arena, which all entry points share because they never run at once.
"""

from collections.abc import Iterator
from typing import Any

import tvm

from gorgon.compiler.graph import RESULTS_ATTRIBUTE
from gorgon.tir_kernels.dsl.vector import round_up

ARENA = "arena"
ARENA_ATTRIBUTE = "gorgon.arena_bytes"
ALIGNMENT = 128


class Placement:
    """Of one entry point. The arena is free from `arena_bytes` on."""

    def __init__(self, function: Any, arena_bytes: int = 0) -> None:
        self._bindings = [binding for block in function.body.blocks for binding in block.bindings]
        self._values = {binding.var: binding.value for binding in self._bindings}
        self._places: dict[Any, tuple[str, int]] = {tensor: (tensor.name, 0) for tensor in function.params[1:]}
        self.arena_bytes = arena_bytes
        self.results = [str(name) for name in function.attrs[RESULTS_ATTRIBUTE]]
        for name, result in zip(self.results, self._values[self._resolve(function.body.body)].fields, strict=True):
            self._places[self._resolve(result)] = (name, 0)

    def calls(self) -> Iterator[Any]:
        """Of kernels, in order."""
        for binding in self._bindings:
            if isinstance(binding.value, tvm.ir.Call) and isinstance(binding.value.op, tvm.ir.GlobalVar):
                yield binding.value

    def place(self, tensor: Any) -> tuple[str, int]:
        """The host's tensor that holds it, and the offset there."""
        variable = self._resolve(tensor)
        if variable not in self._places:
            allocation = self._values[variable]
            match allocation.op.name:
                case "relax.memory.alloc_tensor":
                    name, offset = self.place(allocation.args[0])
                    self._places[variable] = (name, offset + int(allocation.args[1]))
                case "relax.memory.alloc_storage":
                    self._places[variable] = (ARENA, self.arena_bytes)
                    self.arena_bytes += round_up(int(allocation.args[0].values[0]), ALIGNMENT)
                case unplanned:
                    raise NotImplementedError(f"{variable.name} comes from {unplanned}, not from planned memory")
        return self._places[variable]

    def _resolve(self, value: Any) -> Any:
        """Follows aliases and tuple fields back to a parameter, an allocation or a tuple."""
        while True:
            bound = self._values.get(value)
            if isinstance(bound, tvm.ir.TupleGetItem):
                value = self._values[self._resolve(bound.tuple_value)].fields[bound.index]
            elif isinstance(bound, tvm.ir.Var):
                value = bound
            else:
                return value
