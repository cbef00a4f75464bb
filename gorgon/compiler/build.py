"""Compiles one library: import into Relax, run the passes, generate code, and describe the result."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeAlias

from gorgon.checkpoints.mlc.config import ROUNDED_KEY
from gorgon.compiler import entries, passes
from gorgon.compiler.backends.cpu.codegen import write_object
from gorgon.compiler.backends.cpu.driver import ARENA, ARENA_ATTRIBUTE
from gorgon.compiler.backends.cpu.platforms import CUDA, find_platform
from gorgon.compiler.backends.cpu.toolchain import link
from gorgon.compiler.backends.cuda.library import add_variant
from gorgon.compiler.backends.cuda.toolchain import find_cuda_compiler
from gorgon.compiler.drafters import build_drafter
from gorgon.compiler.drafters.eagle3 import usual_taps
from gorgon.compiler.graph import Program
from gorgon.compiler.layers.weights import Store
from gorgon.compiler.models import build_model, with_defaults
from gorgon.compiler.request import LibraryRequest, config_digest
from gorgon.errors import GorgonError
from gorgon.formats import state
from gorgon.formats.manifest import GPU_LIBRARY_FILE, LIBRARY_FILE, DrafterInfo, Limits, Manifest, TensorSpec, Variant
from gorgon.support.host import ISA_FEATURES
from gorgon.tir_kernels.cpu.isa import ISAS
from gorgon.tir_kernels.cuda.architectures import ARCHITECTURES
from gorgon.tir_kernels.cuda.builder import DoesNotFit
from gorgon.tir_kernels.cuda.gpu import Gpu
from gorgon.tir_kernels.cuda.schedules import Schedules

_LONGEST_CONTEXT = 2**24  # positions are rounded to float32 for RoPE

Imported: TypeAlias = tuple[Program, tuple[int, ...], DrafterInfo | None]


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    return {**config, "tie_word_embeddings": False}


def import_model(request: LibraryRequest, isa: str) -> Imported:
    """The entry points in Relax, the layers whose inputs `verify` publishes, and the drafter's description."""
    depth = 0 if request.config.get(ROUNDED_KEY) else with_defaults(request.config).get_text_config().num_hidden_layers
    config = _untied(request.config) if "target" in request.untied else request.config
    model = build_model(config, Store("target", request.quantization, mixed_layers=depth))
    shape = request.drafter
    if shape and "draft" in request.untied:
        shape = replace(shape, options={**shape.options, "config": _untied(shape.options["config"])})
    drafter = shape and build_drafter(shape, model, request.quantization)
    context = min(model.context, request.context or _LONGEST_CONTEXT, _LONGEST_CONTEXT)
    capacity = state.Capacity(request.sequences, request.rows, context, model.vocabulary, request.outputs)
    target = Schedules(Gpu(ARCHITECTURES[isa], capacity)) if isa in ARCHITECTURES else ISAS[isa]
    program = Program(target, capacity, request.calibrating)
    tap_layers = (drafter and drafter.tap_layers) or usual_taps(len(model.layers))
    entries.add_loop(program, model, tap_layers, drafter.shift if drafter else 0)
    if not (drafter and request.drafter):
        return program, tap_layers, None
    return program, tap_layers, entries.add_drafter(program, drafter, request.drafter.kind)


def build_library(
    request: LibraryRequest,
    folder: Path,
    report: Callable[[float], None] = lambda done: None,
    importer: Callable[[LibraryRequest, str], Imported] = import_model,
) -> None:
    """Writes the manifest, and the library or an object per variant. `report` is told the share done."""
    platform = find_platform(request.platform)
    objects = [folder / platform.object_file(isa) for isa in request.isas]
    manifests, arena_bytes = [], 0
    for done, (isa, path) in enumerate(zip(request.isas, objects, strict=True)):
        try:
            program, tap_layers, drafter = importer(request, isa)
        except DoesNotFit as error:
            raise GorgonError(f"the model is too wide for {isa}, where {error}; use the CPU") from error
        report((done + 0.3) / len(objects))
        manifest = _describe(request, program, tap_layers, drafter)
        manifests.append(manifest)
        if manifest != manifests[0]:
            raise RuntimeError(f"the variants {request.isas[0]} and {isa} need different tensors")
        table = {name: index for index, name in enumerate([*(spec.name for spec in manifest.tensors), ARENA])}
        module = passes.lower(program.builder.get(), program.isa, table, manifest.symbol(isa, ""))
        arena_bytes = max(arena_bytes, int(module.attrs[ARENA_ATTRIBUTE]))
        report((done + 0.5) / len(objects))
        if platform is CUDA:
            add_variant(module, ARCHITECTURES[isa], find_cuda_compiler(request.cuda_version), folder / GPU_LIBRARY_FILE)
        else:
            write_object(module, platform, isa, path)
    if platform.linked:
        link(objects, folder / LIBRARY_FILE, platform)
        for path in [] if request.keep_objects else objects:
            path.unlink()
    replace(manifest, tensors=(*manifest.tensors, TensorSpec(ARENA, "arena", "uint8", (arena_bytes,)))).write(folder)
    report(1.0)


def _describe(
    request: LibraryRequest, program: Program, tap_layers: tuple[int, ...], drafter: DrafterInfo | None
) -> Manifest:
    """All but the arena, whose size only the passes know."""
    capacity = program.capacity
    loop_state = {name: TensorSpec(name, "state", *spec) for name, spec in state.tensors(capacity).items()}
    return Manifest(
        model_type=request.config["model_type"],
        quantization=request.quantization,
        variants=tuple(Variant(isa, ISA_FEATURES.get(isa, ())) for isa in request.isas),
        vocabulary=capacity.vocabulary,
        tap_layers=tap_layers,
        limits=Limits(
            capacity.sequences,
            capacity.rows,
            capacity.context,
            state.PAGE,
            state.MAX_DEPTH,
            state.MAX_CHILDREN,
            state.MAX_BIASES,
            program.window,
            capacity.outputs,
        ),
        drafter=drafter,
        entries=tuple(program.entries),
        tensors=tuple({**loop_state, **program.tensors}.values()),
        recipes=tuple(program.recipes.values()),
        platform=request.platform,
        symbol_prefix=request.symbol_prefix,
        config_digest=config_digest(request.config),
        drafter_digest=config_digest(asdict(request.drafter)) if request.drafter else "",
    )
