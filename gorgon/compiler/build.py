"""Compiles one library: imports the model, runs the passes, has the back end generate code, and writes the manifest."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gorgon.compiler import passes
from gorgon.compiler.backends import find_backend
from gorgon.compiler.backends.base import VariantBuild
from gorgon.compiler.dump import IrDump
from gorgon.compiler.graph import HostTensor
from gorgon.compiler.importer import ImportedModel, import_model
from gorgon.compiler.passes.kernels import UNIT_TYPES_ATTRIBUTE
from gorgon.compiler.passes.placement import ARENA, ARENA_ATTRIBUTE
from gorgon.compiler.request import LibraryRequest, config_digest
from gorgon.formats import state
from gorgon.formats.manifest import POOLED, Limits, Manifest, TensorSpec, Variant
from gorgon.tir_kernels.dsl.names import named_values

Report = Callable[[float], None]  # is told the share of the work that is done

_LONGEST_CONTEXT = 2**24  # positions are rounded to float32 for RoPE
_LOWERED_SHARE = 0.5  # of a variant's time, which has passed when code generation starts


def build_library(
    request: LibraryRequest, folder: Path, report: Report = lambda done: None, dump_folder: Path | None = None
) -> None:
    """Writes the manifest and the back end's code to `folder`, and the IR after each pass to `dump_folder`."""
    compile_model(import_model(request), request, folder, report, dump_folder)


def compile_model(
    model: ImportedModel,
    request: LibraryRequest,
    folder: Path,
    report: Report = lambda done: None,
    dump_folder: Path | None = None,
) -> None:
    backend = find_backend(request.target.backend)
    context = min(model.context, request.context or _LONGEST_CONTEXT, _LONGEST_CONTEXT)
    capacity = state.Capacity(request.sequences, request.rows, context, model.vocabulary, request.outputs)
    loop_state = state.tensors(capacity, model.program.capabilities)
    tensor_names = tuple(dict.fromkeys([*loop_state, *model.program.tensors, ARENA]))

    dump = IrDump(dump_folder)
    imported = model.program.module()
    dump.module("Import", imported)
    optimised = passes.run(passes.graph_passes(request.skipped_passes), imported, dump)

    variants = request.target.variants
    layouts = set()
    arena_bytes = 0
    for done, name in enumerate(variants):
        build = VariantBuild(request, name, capacity, tensor_names, folder, dump.of_variant(name))
        with named_values() if dump_folder else nullcontext():
            lowering = [*passes.kernel_passes(backend.schedules(build)), backend.lowering(build)]
            module = passes.run(lowering, optimised, build.dump)
        report((done + _LOWERED_SHARE) / len(variants))
        backend.generate(module, build)
        layouts.add(_tensors(model, capacity, module.attrs[UNIT_TYPES_ATTRIBUTE]))
        arena_bytes = max(arena_bytes, int(module.attrs[ARENA_ATTRIBUTE]))
    if len(layouts) > 1:
        raise RuntimeError(f"the variants {', '.join(variants)} need different tensors")
    backend.link(request, folder)

    tensors = (*layouts.pop(), TensorSpec(ARENA, "arena", "uint8", (arena_bytes,)))
    described = tuple(Variant(name, backend.required_features(name)) for name in variants)
    _manifest(request, model, capacity, described, tensors).write(folder)
    report(1.0)


def _tensors(model: ImportedModel, capacity: state.Capacity, unit_types: Any) -> tuple[TensorSpec, ...]:
    """Returns the loop's state and the program's own tensors. The kernels have chosen the layout of a pool's units."""

    def describe(tensor: HostTensor) -> TensorSpec:
        if tensor.role in POOLED:
            dtype, shape = unit_types[tensor.name]
            return TensorSpec(tensor.name, tensor.role, str(dtype), tuple(map(int, shape)))
        shape = tuple(capacity.limits[size] if isinstance(size, str) else size for size in tensor.shape)
        return TensorSpec(tensor.name, tensor.role, tensor.dtype, shape)

    types = state.tensors(capacity, model.program.capabilities)
    loop_state = [TensorSpec(name, "state", dtype, shape) for name, (dtype, shape) in types.items()]
    return *loop_state, *map(describe, model.program.tensors.values())


def _manifest(
    request: LibraryRequest,
    model: ImportedModel,
    capacity: state.Capacity,
    variants: tuple[Variant, ...],
    tensors: tuple[TensorSpec, ...],
) -> Manifest:
    limits = Limits(
        sequences=capacity.sequences,
        rows=capacity.rows,
        context=capacity.context,
        page=state.PAGE,
        depth=state.MAX_DEPTH,
        proposals=state.MAX_CHILDREN,
        biases=state.MAX_BIASES,
        window=model.program.window,
        outputs=capacity.outputs,
    )
    return Manifest(
        model_type=request.config["model_type"],
        quantization=request.weights_label,
        kv_cache=request.kv_format.name,
        variants=variants,
        vocabulary=capacity.vocabulary,
        tap_layers=model.tap_layers,
        limits=limits,
        drafter=model.drafter,
        entries=tuple(model.program.entry_points),
        tensors=tensors,
        recipes=tuple(model.program.recipes.values()),
        backend=request.target.backend,
        platform=request.target.platform,
        symbol_prefix=request.symbol_prefix,
        config_digest=config_digest(request.config),
        drafter_digest=config_digest(asdict(request.drafter)) if request.drafter else "",
        capabilities=tuple(sorted(model.program.capabilities)),
    )
