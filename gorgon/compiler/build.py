"""Compiles one library: import into Relax, run the passes, generate code, and describe the result."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from gorgon.compiler import entries, passes
from gorgon.compiler.codegen import write_library
from gorgon.compiler.drafters import build_drafter
from gorgon.compiler.drafters.eagle3 import usual_taps
from gorgon.compiler.graph import Program
from gorgon.compiler.layers.weights import Store
from gorgon.compiler.models import build_model
from gorgon.compiler.passes.driver import ARENA, ARENA_ATTRIBUTE
from gorgon.compiler.request import LibraryRequest, config_digest
from gorgon.host import ISA_FEATURES
from gorgon.manifest import LIBRARY_FILE, DrafterInfo, Limits, Manifest, TensorSpec, Variant
from gorgon.tir_kernels import state
from gorgon.tir_kernels.cpu import ISAS

_LONGEST_CONTEXT = 2**24  # positions are rounded to float32 for RoPE


def import_model(request: LibraryRequest, isa: str) -> tuple[Program, tuple[int, ...], DrafterInfo | None]:
    """The entry points in Relax, the layers whose inputs `verify` publishes, and the drafter's description."""
    model = build_model(request.config, Store("target", request.quantization))
    drafter = request.drafter and build_drafter(request.drafter, model, request.quantization)
    context = min(model.context, request.context or _LONGEST_CONTEXT, _LONGEST_CONTEXT)
    capacity = state.Capacity(request.sequences, request.rows, context, model.vocabulary)
    program = Program(ISAS[isa], capacity)
    tap_layers = (drafter and drafter.tap_layers) or usual_taps(len(model.layers))
    entries.add_loop(program, model, tap_layers, drafter.shift if drafter else 0)
    if not (drafter and request.drafter):
        return program, tap_layers, None
    return program, tap_layers, entries.add_drafter(program, drafter, request.drafter.kind)


def build_library(request: LibraryRequest, folder: Path, report: Callable[[float], None] = lambda done: None) -> None:
    """Writes the library and its manifest. `report` is told the share done."""
    [isa] = request.isas
    program, tap_layers, drafter = import_model(request, isa)
    report(0.3)
    capacity = program.capacity
    loop_state = {name: TensorSpec(name, "state", *spec) for name, spec in state.tensors(capacity).items()}
    tensors = {**loop_state, **program.tensors}
    table = {name: index for index, name in enumerate([*tensors, ARENA])}
    module = passes.lower(program.builder.get(), program.isa, table, f"{request.symbol_prefix}_{isa}_")
    report(0.5)
    write_library(module, isa, folder / LIBRARY_FILE)
    Manifest(
        model_type=request.config["model_type"],
        quantization=request.quantization,
        variants=(Variant(isa, ISA_FEATURES[isa]),),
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
        ),
        drafter=drafter,
        entries=tuple(program.entries),
        tensors=(*tensors.values(), TensorSpec(ARENA, "arena", "uint8", (int(module.attrs[ARENA_ATTRIBUTE]),))),
        recipes=tuple(program.recipes.values()),
        platform=request.platform,
        symbol_prefix=request.symbol_prefix,
        config_digest=config_digest(request.config),
        drafter_digest=config_digest(asdict(request.drafter)) if request.drafter else "",
    ).write(folder)
    report(1.0)
