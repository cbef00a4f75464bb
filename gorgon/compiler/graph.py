"""Builds a model's entry points as straight-line Relax, which is the same for every back end."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import tvm
from tvm import relax, tirx

from gorgon.compiler.operators import STATE, OperatorCall
from gorgon.compiler.operators import Tensor as Tensor
from gorgon.compiler.operators import dimensions as dimensions
from gorgon.formats.manifest import SIZES, Role
from gorgon.formats.recipes import Recipe
from gorgon.formats.state import capabilities_of
from gorgon.formats.weights import PANEL
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.ops.base import UNITS, Dimension, Operand, Operator

RESULTS_ATTRIBUTE = "gorgon.results"  # names the host's tensor that each of a function's results is
ALL_OUTPUTS_ATTRIBUTE = "gorgon.all_rows_are_outputs"


@dataclass(frozen=True)
class HostTensor:
    """A tensor that the host allocates and that outlives a call. Its shape may name the library's limits."""

    name: str
    role: Role
    dtype: str
    shape: tuple[Dimension, ...]


class Program:
    """A module under construction, with the host's tensors that its entry points have named so far."""

    def __init__(self, calibrating: bool = False) -> None:
        self.calibrating = calibrating
        self.tensors: dict[str, HostTensor] = {}
        self.recipes: dict[str, Recipe] = {}
        self.entry_points: dict[str, Any] = {}
        self.capabilities: set[str] = set()  # those whose state its operators use
        self.window = 0  # the widest sliding window among the caches that give pages back
        self.rope_sections: tuple[int, ...] = ()  # of M-RoPE, whose positions the drafters then share

    @contextmanager
    def entry_point(self, name: str, all_outputs: bool = False) -> Iterator["Graph"]:
        """Opens a function. With `all_outputs` every row gets logits, which may bound the number of rows."""
        graph = Graph(self, all_outputs)
        builder = graph.builder
        with builder.function(name, attrs={"relax.force_pure": True, ALL_OUTPUTS_ATTRIBUTE: all_outputs}):
            with builder.dataflow():
                yield graph
                # Returning the updated tensors keeps the calls that update them alive.
                results = builder.emit_output(relax.Tuple(list(graph.results.values())), "results")
            function = builder.emit_func_output(results, [graph.sizes, *graph.parameters.values()])
        self.entry_points[name] = builder.get()[function].with_attr(RESULTS_ATTRIBUTE, list(graph.results))

    def module(self) -> Any:
        return tvm.IRModule(self.entry_points)


class Graph:
    """One entry point. It takes the step's sizes, the loop's state as one object, and the tensors that it names."""

    def __init__(self, program: Program, all_outputs: bool) -> None:
        self.program = program
        self.builder = relax.BlockBuilder()
        self._all_outputs = all_outputs
        self._symbols = {name: tirx.Var(name, "int64") for name in SIZES}
        self.sizes = relax.Var("sizes", relax.ShapeType(list(self._symbols.values())))
        self.parameters: dict[str, Tensor] = {STATE: relax.Var(STATE, relax.AnyType())}
        self.results: dict[str, Tensor] = {}  # the newest version of each that was updated or published
        self.shared: dict[str, Any] = {}  # values that several layers use

    def emit(self, expression: Any, name: str = "") -> Tensor:
        """Adds an expression of standard Relax operators. `name` is what the dumped IR calls the result."""
        return self.builder.emit(expression, name)

    def call(self, operator: Operator, **arguments: Any) -> list[Tensor]:
        """Adds a call of one of Gorgon's operators, and returns its outputs. Arguments that it lacks are ignored."""
        call = OperatorCall(
            operator,
            inputs={name: arguments[name] for name in operator.inputs},
            scalars={name: arguments[name] for name in operator.scalars},
            step=(self.sizes, self._newest(STATE)) if operator.takes_state else (),
        )
        names = call.result_names
        result = self.emit(call.to_relax(), operator.name)
        values = [result] if len(names) == 1 else [self.emit(result[index], name) for index, name in enumerate(names)]
        results = dict(zip(names, values, strict=True))
        for name in operator.updated_inputs:
            self.results[self._name_of(call.inputs[name])] = results[name]
        if operator.updates_state:
            self.results[STATE] = results[STATE]
        self.program.capabilities |= {*operator.capabilities, *capabilities_of(operator.updates_state)}
        return [results[name] for name in operator.outputs]

    def weight(self, recipe: Recipe) -> Tensor:
        """Returns the weight that `recipe` makes. A vector's padding is no part of it, unless that lies inside it."""
        self.program.recipes[recipe.name] = recipe
        dtype, shape = recipe.stored_type
        tensor = HostTensor(recipe.name, "weight", dtype, shape)
        if recipe.format != "vector" or recipe.experts:
            return self._parameter(tensor, shape)
        return self._parameter(tensor, (round_up(recipe.shape[0], PANEL),) if recipe.gated else recipe.shape)

    def memory(self, name: str, operand: Operand, role: Role = "state") -> Tensor:
        """Returns the newest version of a tensor that lasts between calls, such as K/V pages. It starts as zeros."""
        return self._parameter(HostTensor(name, role, operand.dtype, operand.shape), operand.shape)

    def input(self, name: str, dtype: str, width: int, per: Literal["rows", "outputs"] = "rows") -> Tensor:
        """Returns a matrix that the host fills before each call of an encoder."""
        return self._parameter(HostTensor(name, "input", dtype, (f"max_{per}", width)), (per, width))

    def publish(self, name: str, rows: Tensor) -> None:
        """Makes `rows` a result, which the host and later entry points find under `name`."""
        count, *rest = dimensions(rows)
        limit = "max_outputs" if self._all_outputs else f"max_{count.name}"
        self.program.tensors[name] = HostTensor(name, "state", str(rows.ty.dtype), (limit, *rest))
        self.results[name] = rows

    def published(self, name: str) -> Tensor:
        """Returns what an earlier entry point published, or the host wrote, with a row for each of this step's."""
        tensor = self.program.tensors[name]
        limit, *rest = tensor.shape
        return self._parameter(tensor, (str(limit).removeprefix("max_"), *rest))

    def _parameter(self, tensor: HostTensor, shape: tuple[Dimension, ...]) -> Tensor:
        self.program.tensors.setdefault(tensor.name, tensor)
        if tensor.name not in self.parameters:
            extents = [self._symbol(size, tensor.role) if isinstance(size, str) else size for size in shape]
            self.parameters[tensor.name] = relax.Var(tensor.name, relax.TensorType(extents, tensor.dtype))
        return self._newest(tensor.name)

    def _symbol(self, name: str, role: Role) -> Any:
        """The host chooses a number of units for each role."""
        if name == UNITS:
            name = f"{role}_{UNITS}"
        return self._symbols.setdefault(name, tirx.Var(name, "int64"))

    def _newest(self, name: str) -> Tensor:
        return self.results.get(name, self.parameters[name])

    def _name_of(self, tensor: Tensor) -> str:
        return next(name for name, value in {**self.parameters, **self.results}.items() if value.same_as(tensor))
