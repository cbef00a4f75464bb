"""LowerToLaunches: from memory-planned Relax to device functions, and a plan of launches that the runtime replays.

The plan is JSON, of version `PLAN_VERSION`:

  buckets   The bounds to which each of the step's sizes is rounded up.
  launches  By the name of its device function, the fields of each `Launch`: its block, and its grid in each bucket.
  entries   For each entry point, its `calls` in order and the tensors that it `writes`. A call has a `label` for
            profiles, the names of its `launches`, which of the step's sizes it passes for the kernel's own `sizes`, and
            its `arguments`. Each is a number, the name of a size, or a tensor's name and an offset in bytes.
"""

import json
from dataclasses import asdict
from typing import Any

import tvm
from tvm import relax

from gorgon.compiler.passes.kernels import kernel_label
from gorgon.compiler.passes.placement import ARENA, ARENA_ATTRIBUTE, Placement
from gorgon.formats.manifest import PLAN_VERSION, SIZES
from gorgon.formats.state import Capacity
from gorgon.tir_kernels.gpu.launches import KernelLaunches, bucket_bounds, device_functions, read_launches

PLAN_ATTRIBUTE = "gorgon.plan"


def lower_to_launches(capacity: Capacity) -> Any:
    def transform(module: Any, context: Any) -> Any:
        entry_points = {}
        kernels: dict[str, KernelLaunches] = {}
        functions: dict[str, Any] = {}
        launches: dict[str, Any] = {}
        for variable, function in module.functions_items():
            name = variable.name_hint
            if isinstance(function, relax.Function):
                entry_points[name] = function
                continue
            kernels[name] = read_launches(function)
            names = _launch_names(name, kernels[name])
            functions.update(zip(names, device_functions(function), strict=True))
            launches.update(zip(names, map(asdict, kernels[name].launches), strict=True))

        # The arena starts with the workspace, which all kernels use in turn.
        workspace_bytes = max((kernel.workspace_bytes for kernel in kernels.values()), default=0)
        entries = {}
        arena_bytes = 1
        for name, function in entry_points.items():
            placement = Placement(function, workspace_bytes)
            sizes = dict(zip(function.params[0].ty.values, SIZES, strict=True))
            calls = [_call(call, module[call.op], kernels, placement, sizes) for call in placement.calls()]
            entries[name] = {"calls": calls, "writes": placement.results}
            arena_bytes = max(arena_bytes, placement.arena_bytes)

        row_bounds = bucket_bounds(capacity.rows)
        buckets = {"sequences": bucket_bounds(capacity.sequences), "rows": row_bounds, "outputs": row_bounds}
        plan = {"version": PLAN_VERSION, "buckets": buckets, "launches": launches, "entries": entries}
        attributes = {ARENA_ATTRIBUTE: arena_bytes, PLAN_ATTRIBUTE: json.dumps(plan)}
        return tvm.IRModule(functions, module.attrs).with_attrs(attributes)

    return tvm.transform.module_pass(transform, opt_level=0, name="LowerToLaunches")


def _launch_names(kernel_name: str, kernel: KernelLaunches) -> list[str]:
    return [f"{kernel_name}_part{index}" for index in range(len(kernel.launches))]


def _call(
    call: Any, function: Any, kernels: dict[str, KernelLaunches], placement: Placement, sizes: dict[Any, str]
) -> dict[str, Any]:
    """Returns the plan's record of one call. `sizes` has the name of each of the entry point's size variables."""
    kernel = kernels[call.op.name_hint]
    addresses: list[Any] = []
    numbers = []
    passed_sizes = {}
    for value, parameter in zip(call.args, function.params, strict=True):
        if isinstance(parameter.ty, tvm.ir.PointerType):
            addresses.append(placement.place(value))
        elif parameter.name in SIZES:
            passed_sizes[parameter.name] = sizes[value]
            addresses.append(sizes[value])
        else:
            numbers.append(int(value))
    workspace = [(ARENA, offset) for offset in kernel.workspace_offsets]
    return {
        "label": kernel_label(call.op),
        "launches": _launch_names(call.op.name_hint, kernel),
        "sizes": passed_sizes,
        "arguments": [*addresses, *workspace, *numbers],  # the runtime adds each grid's `split_count`
    }
