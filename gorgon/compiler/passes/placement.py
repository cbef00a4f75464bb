"""Where the tensors of memory-planned Relax lie.

Parameters and results are the host's tensors, found by name. Planned storage becomes offsets into one more of them,
the arena, which all entry points share because they never run at once.
"""

from collections.abc import Iterator
from typing import Any

import tvm

from gorgon.compiler.graph import RESULTS_ATTRIBUTE
from gorgon.compiler.passes.rewriting import straight_line
from gorgon.support.arithmetic import round_up

ARENA = "arena"
ARENA_ATTRIBUTE = "gorgon.arena_bytes"
ALIGNMENT = 128  # bytes: a GPU's cache line, and two of a CPU's


class Placement:
    """Places one entry point's tensors. The arena is free from `arena_bytes` on, which grows as storage is placed."""

    def __init__(self, function: Any, arena_bytes: int = 0) -> None:
        self.arena_bytes = arena_bytes
        self.results = [str(name) for name in function.attrs[RESULTS_ATTRIBUTE]]
        self._bindings = straight_line(function)
        self._values = {binding.var: binding.value for binding in self._bindings}
        self._places: dict[Any, tuple[str, int]] = {tensor: (tensor.name, 0) for tensor in function.params[1:]}
        returned = self._values[self._resolve(function.body.body)].fields
        for name, result in zip(self.results, returned, strict=True):
            self._places[self._resolve(result)] = (name, 0)

    def calls(self) -> Iterator[Any]:
        """Yields the function's kernel calls in execution order."""
        for binding in self._bindings:
            if isinstance(binding.value, tvm.ir.Call) and isinstance(binding.value.op, tvm.ir.GlobalVar):
                yield binding.value

    def place(self, tensor: Any) -> tuple[str, int]:
        """Returns the host's tensor that holds `tensor`, and the offset there in bytes."""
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
