"""Lowers memory-planned Relax to a GPU's device functions, and a plan of their launches that the runtime replays.

The plan has, by name, each launch's threads, shared memory and grid for every bucket; and for each entry point its
calls and the tensors that it writes. An argument is a number, one of the step's sizes, or a tensor and an offset.
"""

import json
from typing import Any

import tvm
from tvm import relax

from gorgon.compiler.passes.kernels import kernel_label
from gorgon.compiler.passes.placement import ARENA, ARENA_ATTRIBUTE, Placement
from gorgon.formats.manifest import PLAN_VERSION, SIZES
from gorgon.formats.state import Capacity
from gorgon.tir_kernels.cuda.builder import LAUNCHES_ATTRIBUTE, buckets, device_functions

PLAN_ATTRIBUTE = "gorgon.plan"


def lower_to_launches(capacity: Capacity) -> Any:
    def transform(module: Any, context: Any) -> Any:
        functions, launches, by_kernel, workspace = dict[str, Any](), dict[str, Any](), {}, 0
        for variable, function in module.functions_items():
            if not isinstance(function, relax.Function):
                description = json.loads(str(function.attrs[LAUNCHES_ATTRIBUTE]))
                names = [f"{variable.name_hint}_part{index}" for index in range(len(description["launches"]))]
                functions.update(zip(names, device_functions(function), strict=True))
                launches.update(zip(names, description["launches"], strict=True))
                by_kernel[variable.name_hint], workspace = names, max(workspace, description["workspace"])
        entries, arena_bytes = {}, 1
        for variable, function in module.functions_items():
            if isinstance(function, relax.Function):
                placement = Placement(function, workspace)  # the arena starts with the kernels' own workspace
                sizes = dict(zip(function.params[0].ty.values, SIZES, strict=True))
                calls = [_call(call, module[call.op], placement, sizes, by_kernel) for call in placement.calls()]
                entries[variable.name_hint] = {"calls": calls, "writes": placement.results}
                arena_bytes = max(arena_bytes, placement.arena_bytes)
        bounds = {"sequences": buckets(capacity.sequences), "rows": buckets(capacity.rows)}
        plan = {
            "version": PLAN_VERSION,
            "buckets": {**bounds, "outputs": bounds["rows"]},
            "launches": launches,
            "entries": entries,
        }
        return tvm.IRModule(functions, module.attrs).with_attrs(
            {ARENA_ATTRIBUTE: arena_bytes, PLAN_ATTRIBUTE: json.dumps(plan)}
        )

    return tvm.transform.module_pass(transform, opt_level=0, name="LowerToLaunches")


def _call(
    call: Any, kernel: Any, placement: Placement, sizes: dict[Any, str], by_kernel: dict[str, list[str]]
) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for value, parameter in zip(call.args, kernel.params, strict=True):
        is_tensor = isinstance(parameter.ty, tvm.ir.PointerType)
        arguments[parameter.name] = placement.place(value) if is_tensor else sizes.get(value) or int(value)
    return {
        "label": kernel_label(call.op),
        "launches": by_kernel[call.op.name_hint],
        "sizes": {name: value for name, value in arguments.items() if isinstance(value, str)},
        "arguments": [*arguments.values(), (ARENA, 0)],
    }
