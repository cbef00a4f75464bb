"""Compiles one library: imports the model, runs the passes, has the back end generate code, and writes the manifest."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from gorgon.compiler import passes
from gorgon.compiler.backends import find_backend
from gorgon.compiler.backends.base import VariantBuild
from gorgon.compiler.dump import IrDump
from gorgon.compiler.graph import HostTensor, Program
from gorgon.compiler.importer import ImportedEncoder, ImportedModel, import_model
from gorgon.compiler.passes.kernels import UNIT_TYPES_ATTRIBUTE
from gorgon.compiler.passes.placement import ARENA, ARENA_ATTRIBUTE
from gorgon.compiler.request import LibraryRequest, config_digest
from gorgon.formats import state
from gorgon.formats.manifest import ENCODED, POOLED, EncoderInfo, Limits, Manifest, TensorSpec, Variant
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.dsl.names import named_values

Report = Callable[[float], None]  # is told the share of the work that is done

_LONGEST_CONTEXT = 2**24  # positions are rounded to float32 for RoPE
_LOWERED_SHARE = 0.5  # of a variant's time, which has passed when code generation starts
_TOWER_SHARE = 0.2  # of the time that a model with a vision tower takes to compile
_ENCODER_ROW_MULTIPLE = 16  # a GPU packs whole tiles of rows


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
    capacity = _loop_capacity(model, request)

    tensors: tuple[TensorSpec, ...] = ()
    loop_share = 0.0
    if model.program.entry_points:
        loop_share = 1 - _TOWER_SHARE if model.encoder else 1.0
        loop = _Part(model.program, capacity, is_encoder=False)
        tensors = loop.compile(request, folder, lambda done: report(done * loop_share), IrDump(dump_folder))
    encoder = None
    if imported := model.encoder:
        part = _Part(imported.program, _encoder_capacity(imported), is_encoder=True)
        dump = IrDump(dump_folder and dump_folder / "encoder")
        own = part.compile(request, folder, lambda done: report(loop_share + done * (1 - loop_share)), dump)
        per_output = [name for name, each in part.program.tensors.items() if each.shape[0] == "max_outputs"]
        output_inputs = tuple(name for name in per_output if name != ENCODED)
        encoder = EncoderInfo(imported.origin, imported.rows, imported.outputs, own, output_inputs)
    backend.link(request, folder)

    variants = tuple(Variant(name, backend.required_features(name)) for name in request.target.variants)
    _manifest(request, model, capacity, variants, tensors, encoder).write(folder)
    report(1.0)


def _loop_capacity(model: ImportedModel, request: LibraryRequest) -> state.Capacity:
    """An image whose rows see each other must fit one step, beside a row of every other sequence."""
    context = min(model.context, request.context or _LONGEST_CONTEXT, _LONGEST_CONTEXT)
    capacity = state.Capacity(request.sequences, request.rows, context, model.vocabulary, request.outputs)
    needed = model.whole_rows + request.sequences
    if model.whole_rows and needed > capacity.rows:
        return replace(capacity, rows=round_up(needed, state.PAGE), outputs=capacity.most_outputs)
    return capacity


def _encoder_capacity(encoder: ImportedEncoder) -> state.Capacity:
    rows, outputs = (round_up(count, _ENCODER_ROW_MULTIPLE) for count in (encoder.rows, encoder.outputs))
    is_tower = encoder.origin == "vision"  # whose compilation delays a user who may never send an image
    return state.Capacity(sequences=1, rows=rows, context=0, vocabulary=0, outputs=outputs, only_many_rows=is_tower)


@dataclass(frozen=True)
class _Part:
    """The loop or the encoder. Each has its own limits, code and table of tensors."""

    program: Program
    capacity: state.Capacity
    is_encoder: bool

    def compile(self, request: LibraryRequest, folder: Path, report: Report, dump: IrDump) -> tuple[TensorSpec, ...]:
        """Writes the code of each variant, and returns the tensors that all of them take."""
        backend = find_backend(request.target.backend)
        tensor_names = tuple(dict.fromkeys([*self._loop_state(), *self.program.tensors, ARENA]))
        imported = self.program.module()
        dump.module("Import", imported)
        optimised = passes.run(passes.graph_passes(request.skipped_passes), imported, dump)

        variants = request.target.variants
        layouts = set()
        arena_bytes = 0
        for done, name in enumerate(variants):
            own_dump = dump.of_variant(name)
            build = VariantBuild(request, name, self.capacity, tensor_names, folder, own_dump, self.is_encoder)
            with named_values() if dump.writes else nullcontext():
                lowering = [*passes.kernel_passes(backend.schedules(build)), backend.lowering(build)]
                module = passes.run(lowering, optimised, own_dump)
            report((done + _LOWERED_SHARE) / len(variants))
            backend.generate(module, build)
            layouts.add(self._tensors(module.attrs[UNIT_TYPES_ATTRIBUTE]))
            arena_bytes = max(arena_bytes, int(module.attrs[ARENA_ATTRIBUTE]))
        if len(layouts) > 1:
            raise RuntimeError(f"the variants {', '.join(variants)} need different tensors")
        return *layouts.pop(), TensorSpec(ARENA, "arena", "uint8", (arena_bytes,))

    def _loop_state(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        return {} if self.is_encoder else state.tensors(self.capacity, self.program.capabilities)

    def _tensors(self, unit_types: Any) -> tuple[TensorSpec, ...]:
        """Returns the loop's state and the program's own tensors. The kernels have laid out each pool's units."""

        def describe(tensor: HostTensor) -> TensorSpec:
            if tensor.role in POOLED:
                dtype, shape = unit_types[tensor.name]
                return TensorSpec(tensor.name, tensor.role, str(dtype), tuple(map(int, shape)))
            shape = tuple(self.capacity.limits[size] if isinstance(size, str) else size for size in tensor.shape)
            return TensorSpec(tensor.name, tensor.role, tensor.dtype, shape)

        loop_state = [TensorSpec(name, "state", dtype, shape) for name, (dtype, shape) in self._loop_state().items()]
        return *loop_state, *map(describe, self.program.tensors.values())


def _manifest(
    request: LibraryRequest,
    model: ImportedModel,
    capacity: state.Capacity,
    variants: tuple[Variant, ...],
    tensors: tuple[TensorSpec, ...],
    encoder: EncoderInfo | None,
) -> Manifest:
    encoder_recipes = model.encoder.program.recipes.values() if model.encoder else ()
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
        whole_rows=model.whole_rows,
        chunk_rows=request.rows if capacity.rows > request.rows else 0,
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
        recipes=(*model.program.recipes.values(), *encoder_recipes),
        backend=request.target.backend,
        platform=request.target.platform,
        symbol_prefix=request.symbol_prefix,
        config_digest=config_digest(request.config),
        drafter_digest=config_digest(asdict(request.drafter)) if request.drafter else "",
        capabilities=tuple(sorted(model.program.capabilities)),
        encoder=encoder,
        image_refusal=model.image_refusal,
    )
