"""SelectKernels: the one pass that knows the target. It replaces each operator with calls of the back end's kernels.

A kernel's parameters are bound by name: to the operator's inputs and scalars, to the step's sizes, to the outputs of
the schedule's earlier stages, or else to tensors of the loop's state. The state thus turns from one object into the
tensors that the kernels really use.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from gorgon.compiler.graph import ALL_OUTPUTS_ATTRIBUTE, RESULTS_ATTRIBUTE
from gorgon.compiler.operators import STATE, OperatorCall, Tensor, callee_name
from gorgon.compiler.passes.fallback import FallbackCall, no_kernel
from gorgon.compiler.passes.rewriting import straight_line
from gorgon.formats import state
from gorgon.tir_kernels.dsl.builder import Kernel, Parameter
from gorgon.tir_kernels.ops.base import UNITS, Operator
from gorgon.tir_kernels.schedules import Schedules

UNIT_TYPES_ATTRIBUTE = "gorgon.unit_types"  # the dtype and shape of one page or recurrent state, by its pool's name
_KERNEL_SUFFIX = "_kernel"


def select_kernels(schedules: Schedules) -> Any:
    def transform(module: Any, context: Any) -> Any:
        library = _KernelLibrary(schedules)
        entry_points = {
            variable: _EntryPoint(library, module, function).write(variable.name_hint)
            for variable, function in module.functions_items()
            if isinstance(function, relax.Function)
        }
        selected = library.builder.get()
        for variable, function in entry_points.items():
            selected[tvm.ir.GlobalVar(variable.name_hint)] = function
        return selected.with_attr(UNIT_TYPES_ATTRIBUTE, library.unit_types)

    return tvm.transform.module_pass(transform, opt_level=0, name="SelectKernels")


def kernel_label(function: Any) -> str:
    """Returns what a profile calls the kernel that has this global variable."""
    return str(function.name_hint).rpartition(_KERNEL_SUFFIX)[0]


@dataclass(frozen=True)
class _AddedKernel:
    function: Any  # its global variable
    kernel: Kernel


class _KernelLibrary:
    """The kernels of the new module, each distinct one once."""

    def __init__(self, schedules: Schedules) -> None:
        self.schedules = schedules
        self.builder = relax.BlockBuilder()
        self.unit_types: dict[str, tuple[str, tuple[Any, ...]]] = {}
        self._of_operator: dict[Operator, list[_AddedKernel]] = {}
        self._of_definition: dict[Any, _AddedKernel] = {}

    def stages(self, operator: Operator) -> list[_AddedKernel]:
        if operator not in self._of_operator:
            if type(operator) not in self.schedules.table:
                raise no_kernel(f"gorgon.{operator.name}")
            self._of_operator[operator] = [self._add(kernel) for kernel in self.schedules.kernels(operator)]
        return self._of_operator[operator]

    def fallback(self, call: FallbackCall) -> _AddedKernel:
        if call.key not in self._of_definition:
            self._of_definition[call.key] = self._add(call.build(self.schedules))
        return self._of_definition[call.key]

    def record_unit(self, pool: str, parameter: Parameter) -> None:
        unit = (parameter.dtype, (parameter.shape or ())[1:])
        if self.unit_types.setdefault(pool, unit) != unit:
            raise TypeError(f"kernels declare the units of {pool} as both {self.unit_types[pool]} and {unit}")

    def _add(self, kernel: Kernel) -> _AddedKernel:
        return _AddedKernel(self.builder.add_func(kernel.function, kernel.name + _KERNEL_SUFFIX), kernel)


class _EntryPoint:
    """Writes one function anew."""

    def __init__(self, library: _KernelLibrary, module: Any, function: Any) -> None:
        self._library = library
        self._builder = relax.BlockBuilder()
        self._module = module
        self._function = function
        # For each of the old function's variables: a new variable, a list of these for a tuple, or None for the state.
        self._values: dict[Any, Any] = {each: None if each.name == STATE else each for each in function.params}
        self._hosts = {each: str(each.name) for each in function.params}  # the host's tensor that each version is of
        self._state_types = state.tensors(library.schedules.capacity, state.CAPABILITIES)
        self._state_parameters: dict[str, Tensor] = {}
        self._state_updates: dict[str, Tensor] = {}

    def write(self, name: str) -> Any:
        function = self._function
        builder = self._builder
        with builder.function(name, attrs={"relax.force_pure": True, "tir_var_upper_bound": self._size_bounds()}):
            with builder.dataflow():
                for binding in straight_line(function):
                    self._values[binding.var] = self._translate(binding.value, str(binding.var.name))
                names = map(str, function.attrs[RESULTS_ATTRIBUTE])
                results = dict(zip(names, self._values[function.body.body], strict=True))
                results.pop(STATE, None)
                results |= self._state_updates
                output = builder.emit_output(relax.Tuple(list(results.values())), "results")
            parameters = [each for each in function.params if each.name != STATE]
            written = builder.emit_func_output(output, [*parameters, *self._state_parameters.values()])
        return builder.get()[written].with_attr(RESULTS_ATTRIBUTE, list(results))

    def _size_bounds(self) -> dict[str, int]:
        """Returns the largest value of each of the step's sizes, for which memory is planned."""
        capacity = self._library.schedules.capacity
        rows = capacity.most_outputs if self._function.attrs[ALL_OUTPUTS_ATTRIBUTE] else capacity.rows
        return {
            "sequences": capacity.sequences,
            "rows": rows,
            "outputs": capacity.most_outputs,
            "level": state.MAX_DEPTH,
        }

    def _translate(self, value: Any, name: str) -> Any:
        if isinstance(value, tvm.ir.Var):
            return self._values[value]
        if isinstance(value, tvm.ir.Tuple):
            return [self._translate(item, name) for item in value.fields]
        if isinstance(value, tvm.ir.TupleGetItem):
            return self._translate(value.tuple_value, name)[value.index]
        if call := OperatorCall.read(value):
            return self._call_operator(call, name)
        if callee_name(value) == "relax.call_tir":
            return self._call_fallback(FallbackCall(self._module, value), name)
        raise no_kernel(callee_name(value) or type(value).__name__)

    def _call_operator(self, call: OperatorCall, name: str) -> Any:
        operator = call.operator
        sizes = call.sizes()
        values = {key: self._translate(tensor, name) for key, tensor in call.inputs.items()}
        for stage in self._library.stages(operator):
            self._check_updates(stage.kernel, operator)
            types = {
                each.name: _output_type(each, sizes) for each in stage.kernel.parameters if each.access == "output"
            }
            values |= self._call_kernel(stage, {**sizes, **call.scalars, **values}, types, name)
        results = [None if key == STATE else values[key] for key in call.result_names]
        return results[0] if len(results) == 1 else results

    def _call_fallback(self, call: FallbackCall, name: str) -> Any:
        tensors = {key: self._translate(tensor, name) for key, tensor in call.inputs.items()}
        values = self._call_kernel(self._library.fallback(call), {**call.sizes, **tensors}, call.output_types(), name)
        results = [values[key] for key in call.result_names]
        return results if call.returns_tuple else results[0]

    def _call_kernel(
        self, added: _AddedKernel, given: Mapping[str, Any], output_types: Mapping[str, Any], name: str
    ) -> dict[str, Tensor]:
        """Emits one `call_tir`, and returns by name its outputs and the new versions of the given tensors."""
        inputs = [each for each in added.kernel.parameters if each.access != "output"]
        outputs = [each.name for each in added.kernel.parameters if each.access == "output"]
        arguments = [self._argument(each, given) for each in inputs]
        updated = [index for index, each in enumerate(inputs) if each.access == "update"]
        types = [*(arguments[index].ty for index in updated), *(output_types[key] for key in outputs)]
        if updated:
            call = relax.call_tir_inplace(added.function, arguments, updated + [-1] * len(outputs), types)
        else:
            call = relax.call_tir(added.function, arguments, types)
        result = self._builder.emit(call, name)

        keys = [*(inputs[index].name for index in updated), *outputs]
        values = [result] if len(keys) == 1 else [self._builder.emit(result[at], key) for at, key in enumerate(keys)]
        results = dict(zip(keys, values, strict=True))
        for index in updated:
            key = inputs[index].name
            if key in given:
                self._hosts[results[key]] = self._hosts[arguments[index]]
            else:
                self._state_updates[key] = results.pop(key)
        return results

    def _argument(self, parameter: Parameter, given: Mapping[str, Any]) -> Any:
        name = parameter.name
        if parameter.shape is None:
            return relax.prim_value(given[name])
        if name not in given:
            return self._state_tensor(name)
        if parameter.shape[:1] == (UNITS,):
            self._library.record_unit(self._hosts[given[name]], parameter)
        return given[name]

    def _state_tensor(self, name: str) -> Tensor:
        """Returns the newest version of a tensor of the loop's state."""
        if name not in self._state_parameters:
            dtype, shape = self._state_types[name]
            self._state_parameters[name] = relax.Var(name, relax.TensorType(shape, dtype))
        return self._state_updates.get(name, self._state_parameters[name])

    def _check_updates(self, kernel: Kernel, operator: Operator) -> None:
        allowed = {*operator.updates_state, *operator.updated_inputs}
        for parameter in kernel.parameters:
            if parameter.access == "update" and parameter.name not in allowed:
                raise TypeError(
                    f"{kernel.name} writes {parameter.name}, which the spec of {operator.name} does not list"
                )


def _output_type(parameter: Parameter, sizes: Mapping[str, Any]) -> Any:
    shape = [sizes[size] if isinstance(size, str) else size for size in parameter.shape or ()]
    return relax.TensorType(shape, parameter.dtype)
