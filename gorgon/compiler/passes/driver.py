"""Lowers memory-planned Relax to TIR functions of the C type `int32_t (void **tensors, const int32_t *sizes)`.

Parameters and results are the host's tensors, found in the table by name. Planned storage becomes offsets into one
more of them, the arena, which all entry points share because they never run at once.
"""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax, tirx

from gorgon.compiler.graph import RESULTS_ATTRIBUTE
from gorgon.tir_kernels.builder import Builder, cast
from gorgon.tir_kernels.vector import round_up

ARENA = "arena"
ARENA_ATTRIBUTE = "gorgon.arena_bytes"
_ALIGNMENT = 128


def lower_to_driver(table: Mapping[str, int], prefix: str) -> Any:
    def transform(module: Any, context: Any) -> Any:
        functions, arena_bytes = {}, _ALIGNMENT
        for variable, function in module.functions_items():
            if isinstance(function, relax.Function):
                driver = _Driver(module, function, table)
                symbol = prefix + variable.name_hint
                functions[tvm.ir.GlobalVar(symbol)] = driver.lower().with_attr("global_symbol", symbol)
                arena_bytes = max(arena_bytes, driver.arena_bytes)
            else:
                functions[variable] = function
        return tvm.IRModule(functions).with_attr(ARENA_ATTRIBUTE, arena_bytes)

    return tvm.transform.module_pass(transform, opt_level=0, name="LowerToDriver")


class _Driver:
    def __init__(self, module: Any, function: Any, table: Mapping[str, int]) -> None:
        self._module, self._function, self._table = module, function, table
        self._bindings = [binding for block in function.body.blocks for binding in block.bindings]
        self._values = {binding.var: binding.value for binding in self._bindings}
        self._k = Builder("driver")
        self._pointers = self._k.tensor("tensors", "uint64", (len(table),))
        sizes = self._k.tensor("sizes", "int32", (len(function.params[0].ty.values),))
        self._sizes = {size: cast(sizes[index], "int64") for index, size in enumerate(function.params[0].ty.values)}
        self._places: dict[Any, tuple[str, int]] = {tensor: (tensor.name, 0) for tensor in function.params[1:]}
        self.arena_bytes = 0

    def lower(self) -> Any:
        results = self._resolve(self._function.body.body)
        for name, result in zip(self._function.attrs[RESULTS_ATTRIBUTE], self._values[results].fields, strict=True):
            self._places[self._resolve(result)] = (str(name), 0)
        for binding in self._bindings:
            call = binding.value
            if isinstance(call, tvm.ir.Call) and isinstance(call.op, tvm.ir.GlobalVar):
                parameters = self._module[call.op].params
                arguments = [self._argument(*pair) for pair in zip(call.args, parameters, strict=True)]
                self._mark(call.op.name_hint, dict(zip((p.name for p in parameters), arguments, strict=True)))
                self._k.evaluate(tvm.ir.Call(call.op, arguments, ret_ty="int32"))
        return self._k.finish().function

    def _mark(self, function: str, arguments: Mapping[str, Any]) -> None:
        """Lets the thread pool time each kernel, when it is asked to."""
        rows = cast(arguments.get("rows", 0), "int64")
        self._k.evaluate(tirx.call_extern("int32", "gorgon_pool_mark", function.partition("_kernel")[0], rows))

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

    def _argument(self, value: Any, parameter: Any) -> Any:
        if not isinstance(parameter.ty, tvm.ir.PointerType):
            return self._sizes.get(value, value)
        name, offset = self._place(self._resolve(value))
        return tirx.reinterpret(parameter.ty, self._pointers[self._table[name]] + tirx.const(offset, "uint64"))

    def _place(self, variable: Any) -> tuple[str, int]:
        if variable not in self._places:
            allocation = self._values[variable]
            match allocation.op.name:
                case "relax.memory.alloc_tensor":
                    name, offset = self._place(allocation.args[0])
                    self._places[variable] = (name, offset + int(allocation.args[1]))
                case "relax.memory.alloc_storage":
                    self._places[variable] = (ARENA, self.arena_bytes)
                    self.arena_bytes += round_up(int(allocation.args[0].values[0]), _ALIGNMENT)
                case unplanned:
                    raise NotImplementedError(f"{variable.name} comes from {unplanned}, not from planned memory")
        return self._places[variable]
