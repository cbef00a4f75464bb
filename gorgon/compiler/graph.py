"""Builds one entry point as straight-line Relax."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import tvm
from tvm import relax, tirx

from gorgon.formats.manifest import SIZES, Role, TensorSpec
from gorgon.formats.recipes import Recipe
from gorgon.formats.state import MAX_DEPTH, Capacity
from gorgon.formats.weights.quantization import stored_type
from gorgon.tir_kernels.cpu.isa import Isa
from gorgon.tir_kernels.cpu.kv_cache import CacheShape
from gorgon.tir_kernels.cuda.schedules import Schedules
from gorgon.tir_kernels.dsl.builder import Kernel

Tensor: TypeAlias = Any  # a Relax variable
Target: TypeAlias = Isa | Schedules

RESULTS_ATTRIBUTE = "gorgon.results"


def operator(name: str, arguments: Sequence[Tensor], result: Any, **attributes: Any) -> Any:
    """A call of one of our own high-level operators, which a pass later fuses or replaces with a kernel."""
    encoded = tvm.ir.StringImm(json.dumps(attributes))
    return relax.call_pure_packed(f"gorgon.{name}", encoded, *arguments, ty_args=result)


def dimensions(tensor: Tensor) -> list[Any]:
    return [int(size) if isinstance(size, tirx.IntImm) else size for size in tensor.ty.shape.values]


def floats(*shape: Any) -> Any:
    return relax.TensorType(shape, "float32")


def call_kernel(builder: Any, function: Any, kernel: Kernel, arguments: Sequence[Any]) -> list[Tensor]:
    """Emits a `call_tir`. Returns the arguments that the kernel updates in place, then its outputs."""
    inputs = list(zip(kernel.parameters, arguments, strict=False))
    sizes = {parameter.name: value for parameter, value in inputs if parameter.shape is None}
    updated = [index for index, (parameter, _) in enumerate(inputs) if parameter.access == "update"]
    outputs = [
        relax.TensorType([sizes[size] if isinstance(size, str) else size for size in output.shape or ()], output.dtype)
        for output in kernel.parameters[len(arguments) :]
    ]
    values = [relax.prim_value(value) if parameter.shape is None else value for parameter, value in inputs]
    types = [arguments[index].ty for index in updated] + outputs
    if updated:
        result = builder.emit(relax.call_tir_inplace(function, values, updated + [-1] * len(outputs), types))
    else:
        result = builder.emit(relax.call_tir(function, values, types))
    return [result] if len(types) == 1 else [builder.emit(result[index]) for index in range(len(types))]


class Program:
    """A module under construction, with the host's tensors that its entry points have named so far."""

    def __init__(self, isa: Target, capacity: Capacity, calibrating: bool = False) -> None:
        self.isa, self.capacity, self.calibrating = isa, capacity, calibrating
        self.builder = relax.BlockBuilder()
        self.tensors: dict[str, TensorSpec] = {}
        self.recipes: dict[str, Recipe] = {}
        self.entries: list[str] = []
        self.window = 0  # the widest among the caches that give pages back
        self._kernels: dict[tuple[Any, ...], tuple[Any, Kernel]] = {}

    def kernel(self, make: Any, *arguments: Any) -> tuple[Any, Kernel]:
        """Builds and adds each distinct kernel once."""
        key = (make, *arguments)
        if key not in self._kernels:
            kernel = self.isa.kernel(make, *arguments)
            self._kernels[key] = self.builder.add_func(kernel.function, f"{kernel.name}_kernel"), kernel
        return self._kernels[key]

    @contextmanager
    def entry(self, name: str, all_outputs: bool = False) -> Iterator["Graph"]:
        """With `all_outputs`, every row gets logits, which may bound their number."""
        graph = Graph(self)
        bounds = graph.bounds
        bounds["rows"] = bounds["outputs" if all_outputs else "rows"]
        with self.builder.function(name, attrs={"tir_var_upper_bound": bounds, "relax.force_pure": True}):
            with self.builder.dataflow():
                yield graph
                # Returning the updated state keeps the calls that update it alive.
                result = self.builder.emit_output(relax.Tuple(list(graph.results.values())))
            sizes = relax.Var("sizes", relax.ShapeType(list(graph.sizes.values())))
            function = self.builder.emit_func_output(result, [sizes, *graph.parameters.values()])
        self.builder.update_func(function, self.builder.get()[function].with_attr(RESULTS_ATTRIBUTE, [*graph.results]))
        self.entries.append(name)


class Graph:
    def __init__(self, program: Program) -> None:
        self.program, self.isa, self.capacity = program, program.isa, program.capacity
        self.sizes = {name: tirx.Var(name, "int64") for name in SIZES}
        most = self.capacity
        self.bounds = {"sequences": most.sequences, "rows": most.rows, "outputs": most.most_outputs, "level": MAX_DEPTH}
        self.parameters: dict[str, Tensor] = {}
        self.results: dict[str, Tensor] = {}
        self.shared: dict[str, Tensor] = {}  # values that several layers use

    def emit(self, expression: Any) -> Tensor:
        return self.program.builder.emit(expression)

    def weight(self, recipe: Recipe) -> Tensor:
        self.program.recipes[recipe.name] = recipe
        dtype, shape = stored_type(recipe)
        seen_as = recipe.shape if recipe.format == "vector" else shape  # a vector's padding is not part of it
        return self._host_tensor(TensorSpec(recipe.name, "weight", dtype, shape), seen_as)

    def pages(self, name: str, shape: CacheShape, window: int = 0) -> Tensor:
        """With a `window`, the pages are found through `window_table`, and the host takes back those behind it."""
        self.program.window = max(self.program.window, window)
        role: Role = "window_pages" if window else "pages"
        return self._host_tensor(TensorSpec(name, role, shape.dtype, self.isa.page_shape(shape)), None)

    def recurrent(self, name: str, dtype: str, shape: tuple[int, ...]) -> Tensor:
        """States of that shape, found through `state_table`. A row at position 0 must not read its state."""
        return self._host_tensor(TensorSpec(name, "recurrent", dtype, shape), None)

    def totals(self, name: str, size: int) -> Tensor:
        """Running sums that the host reads."""
        return self._host_tensor(TensorSpec(name, "state", "float64", (size,)), (size,))

    def publish(self, name: str, rows: Tensor) -> None:
        """Makes `rows` a result, which the host and later entry points find under `name`."""
        count, width = dimensions(rows)
        self.program.tensors[name] = TensorSpec(name, "state", "float32", (self.bounds[count.name], width))
        self.results[name] = rows

    def published(self, name: str) -> Tensor:
        spec = self.program.tensors[name]
        return self._host_tensor(spec, (self.sizes["rows"], spec.shape[1]))

    def call(self, make: Any, *options: Any, **bound: Any) -> list[Tensor]:
        """Calls the kernel `make(*options)` and returns its outputs.

        Parameters not `bound` here are the step's sizes and the host's state, by name.
        """
        function, kernel = self.program.kernel(make, *options)
        inputs = [parameter for parameter in kernel.parameters if parameter.access != "output"]
        for parameter in inputs:
            if parameter.name in bound:
                continue
            if parameter.shape is None:
                bound[parameter.name] = self.sizes[parameter.name]
            else:
                shape = tuple(map(int, parameter.shape))
                bound[parameter.name] = self._host_tensor(
                    TensorSpec(parameter.name, "state", parameter.dtype, shape), shape
                )
        results = call_kernel(self.program.builder, function, kernel, [bound[parameter.name] for parameter in inputs])
        for parameter in inputs:
            if parameter.access == "update":
                self.results[self._name_of(bound[parameter.name])] = results.pop(0)
        return results

    def _host_tensor(self, spec: TensorSpec, shape: Sequence[Any] | None) -> Tensor:
        """The newest version of one of the host's tensors."""
        self.program.tensors.setdefault(spec.name, spec)
        if spec.name not in self.parameters:
            self.parameters[spec.name] = relax.Var(spec.name, relax.TensorType(shape or (1, *spec.shape), spec.dtype))
        return self.results.get(spec.name, self.parameters[spec.name])

    def _name_of(self, tensor: Tensor) -> str:
        return next(name for name, value in {**self.parameters, **self.results}.items() if value.same_as(tensor))
