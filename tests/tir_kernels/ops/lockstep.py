"""Compiles cases into one library, and runs each call both there and through the operators' references."""

import copy

import numpy as np

from gorgon.compiler.graph import Program
from gorgon.formats.state import SCHEMA
from gorgon.tir_kernels.ops.base import UNITS
from tests.support.programs import POOL_UNITS, host_rows, publish_whole
from tests.tir_kernels.steps import neutral_step

FLOAT32_ERROR = 1e-5  # of a float32 sum of a few hundred terms of about unit size
_UNWRITTEN = 0xFF  # NaN as a float, so a row that is left out, or read though it is not in the step, shows
_COUNTS = ("rows", "outputs")


def program_of(cases):
    """Returns a program with an entry point for each chain of each case."""
    program = Program()
    for index, case in enumerate(cases):
        for key, chain in case.chains.items():
            with program.entry_point(f"case{index}_{key}") as graph:
                _emit(graph, f"case{index}", key, chain, _shared_operands(case))
    return program


def _shared_operands(case):
    return {name: op.inputs[name] for op in case.operators for name in op.updated_inputs}


def _source(name, operand, produced):
    """Returns the name of the earlier output that an input is, or None. `produced` has their operands by name."""
    if operand.opaque:
        return [key for key, output in produced.items() if output.opaque][-1]
    return name if name in produced else None


def _emit(graph, prefix, key, chain, shared):
    produced = {}
    values = {}
    for op in chain.operators:
        arguments = {}
        for name, operand in op.inputs.items():
            host_name = f"{prefix}_{key}_{op.name}_{name}"
            if name in shared:
                arguments[name] = graph.memory(f"{prefix}_{name}", operand, _role(name, operand))
            elif source := _source(name, operand, produced):
                arguments[name] = values[source]
            elif operand.shape[0] in _COUNTS:
                count, *shape = operand.shape
                arguments[name] = host_rows(graph, host_name, *shape, dtype=operand.dtype, count=count)
            else:
                arguments[name] = graph.memory(host_name, operand)
        values.update(zip(op.outputs, graph.call(op, **arguments, **chain.scalars), strict=True))
        produced |= op.outputs
    for name, operand in produced.items():
        if operand.shape[0] not in _COUNTS:
            publish_whole(graph, f"{prefix}_{key}_{name}", values[name])
        elif not operand.opaque:
            graph.publish(f"{prefix}_{key}_{name}", values[name])


def _role(name, operand):
    if operand.shape[0] != UNITS:
        return "state"
    return "pages" if name == "pages" else "recurrent"


class Lockstep:
    """A loaded library, and the references' copy of the tensors that its cases keep between calls."""

    def __init__(self, library, cases):
        self._library = library
        self._prefixes = {case: f"case{index}" for index, case in enumerate(cases)}
        self._memory = {case: _zeroed_memory(case) for case in cases}
        self._capacity = cases[0].capacity
        present = {tensor.name for tensor in library.manifest.tensors}
        updated = {name for case in cases for op in case.operators for name in op.updates_state}
        # A device with its own memory does not let the host write what the library reports.
        self._reports = [tensor.name for tensor in SCHEMA if tensor.reported and tensor.name in updated]
        self._writable = [tensor.name for tensor in SCHEMA if tensor.name in present - {*self._reports}]

    def new_step(self):
        step = neutral_step(self._capacity)
        self._fetch_reports(step)
        return step

    def run(self, case, step, key="main", /, *, rtol=FLOAT32_ERROR, atol=FLOAT32_ERROR, compare=True, **inputs):
        """Calls one of a case's entry points. Returns its outputs and the tensors that it updated, by name.

        Every element of those and of the loop's state must match the references: an integer exactly, and a float
        within `atol + rtol * abs(expected)`. `atol` may be an array, or a dict by name. `step` is then the device's.
        """
        chain = case.chains[key]
        prefix = self._prefixes[case]
        memory = self._memory[case]
        self._fetch_reports(step)
        if not any(op.takes_state for op in chain.operators):
            _count_rows(step, chain, inputs)
        for name in self._writable:
            self._library[name][:] = getattr(step, name)
        for name in memory.keys() & inputs.keys():
            memory[name][:] = inputs[name]
            self._library[f"{prefix}_{name}"][:] = inputs[name]

        expected_step = _writable_copy(step)
        outputs = self._run_references(case, key, expected_step, inputs)
        for name in outputs:
            self._write(f"{prefix}_{key}_{name}", ())
        self._library.call(f"{prefix}_{key}", step.sequences, step.level)

        actual = {name: self._read(f"{prefix}_{key}_{name}", len(outputs[name])) for name in outputs}
        for op in chain.operators:
            for name in op.updated_inputs:
                if not op.inputs[name].opaque:
                    outputs[name] = memory[name]
                    actual[name] = np.array(self._library[f"{prefix}_{name}"][:])
            for name in op.updates_state:
                setattr(step, name, np.array(self._library[name][:]))
        self._fetch_reports(step)
        if compare:
            pairs = {name: (actual[name], outputs[name]) for name in outputs}
            pairs |= {name: (getattr(step, name), getattr(expected_step, name)) for name in self._reports}
            pairs |= {name: (getattr(step, name), getattr(expected_step, name)) for name in self._writable}
            for name, (found, wanted) in pairs.items():
                assert_within(name, found, wanted, rtol, atol.get(name, 0) if isinstance(atol, dict) else atol)
        return actual

    def _run_references(self, case, key, step, inputs):
        """Also gives the device each input as the reference takes it. Returns the outputs that are not opaque."""
        chain = case.chains[key]
        memory = self._memory[case]
        produced = {}
        values = {}
        for op in chain.operators:
            arguments = {name: chain.scalars[name] for name in op.scalars}
            for name, operand in op.inputs.items():
                if name in memory:
                    arguments[name] = memory[name]
                elif source := _source(name, operand, produced):
                    arguments[name] = values[source]
                else:
                    given = inputs.get(f"{op.name}_{name}", inputs.get(name))
                    assert given is not None, f"the test gives {op.name} no {name}"
                    assert (given.dtype, given.shape) == (operand.dtype, _shape(operand, step)), name
                    self._write(f"{self._prefixes[case]}_{key}_{op.name}_{name}", given)
                    arguments[name] = given
            shapes = {name: _shape(operand, step) for name, operand in op.outputs.items()}
            results = op.reference(step, **arguments) if op.takes_state else op.reference(**arguments)
            assert {name: result.shape for name, result in results.items()} == shapes
            values |= results
            produced |= op.outputs
        return {name: values[name] for name, operand in produced.items() if not operand.opaque}

    def _write(self, name, rows):
        """Writes the first rows of a tensor, and marks the others as unwritten."""
        whole = np.array(self._library[name][:])
        whole.view(np.uint8)[:] = _UNWRITTEN
        if len(rows):
            whole[: len(rows)] = rows
        self._library[name][:] = whole

    def _read(self, name, count):
        whole = np.array(self._library[name][:])
        assert (whole[count:].view(np.uint8) == _UNWRITTEN).all(), f"{name} was written past its {count} rows"
        return whole[:count]

    def _fetch_reports(self, step):
        for name in self._reports:
            report = np.array(self._library[name][:])
            report.flags.writeable = False
            setattr(step, name, report)


def assert_within(name, actual, expected, rtol, atol):
    """Compares every element that the reference defines. NaN equals nothing."""
    if not np.ma.is_masked(expected) and np.array_equal(actual, expected):
        return
    defined = ~np.ma.getmaskarray(expected)
    expected = np.ma.filled(expected, 0).astype(actual.dtype)
    agrees = actual == expected
    if actual.dtype.kind == "f" and not agrees.all():
        agrees |= np.abs(actual - expected) <= atol + rtol * np.abs(expected)
    wrong = np.argwhere(defined & ~agrees)
    examples = [f"{index.tolist()}: {actual[*index]}, not {expected[*index]}" for index in wrong[:5]]
    assert not len(wrong), f"{len(wrong)} of {actual.size} elements of {name} are wrong; " + "; ".join(examples)


def _shape(operand, step):
    sizes = {"rows": step.rows, "outputs": step.outputs, UNITS: POOL_UNITS, **step.capacity.limits}
    return tuple(sizes.get(size, size) for size in operand.shape)


def _zeroed_memory(case):
    step = neutral_step(case.capacity)
    return {name: np.zeros(_shape(each, step), each.dtype) for name, each in _shared_operands(case).items()}


def _count_rows(step, chain, inputs):
    """Spares a test of operators that take no state the laying out of rows."""
    for name, operand in chain.operators[0].inputs.items():
        if operand.shape[0] == "rows":
            step.row_count[0] = len(inputs[name])


def _writable_copy(step):
    duplicate = copy.copy(step)
    for tensor in SCHEMA:
        setattr(duplicate, tensor.name, getattr(step, tensor.name).copy())
    return duplicate
