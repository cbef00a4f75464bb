"""Imports a model and its drafter into Relax, once for all back ends and variants."""

from dataclasses import dataclass, replace
from typing import Any

from gorgon.compiler import entry_points
from gorgon.compiler.drafters import build_drafter
from gorgon.compiler.drafters.eagle3 import usual_taps
from gorgon.compiler.graph import Program
from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.layers.encoder import Encoder
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models import build_model, mixed_layers
from gorgon.compiler.precision import tower_quantization
from gorgon.compiler.request import LibraryRequest
from gorgon.errors import GorgonError
from gorgon.formats.manifest import ENCODE, ENCODED, DrafterInfo
from gorgon.formats.recipes import Origin


@dataclass(frozen=True)
class ImportedEncoder:
    program: Program
    origin: Origin
    rows: int
    outputs: int


@dataclass(frozen=True)
class ImportedModel:
    program: Program  # the loop, which is empty if the model is nothing but an encoder
    context: int  # the most that the model allows
    vocabulary: int
    tap_layers: tuple[int, ...] = ()  # the layers whose inputs `verify` publishes
    drafter: DrafterInfo | None = None
    encoder: ImportedEncoder | None = None
    image_refusal: str = ""
    whole_rows: int = 0  # as in `Vision`


def import_model(request: LibraryRequest) -> ImportedModel:
    config = _untied(request.config) if "target" in request.untied else request.config
    store = WeightScope(
        "target",
        request.quantization,
        mixed_layers=mixed_layers(config),
        kv_cache=request.kv_cache,
        stored=request.stored_formats,
    )
    model = build_model(config, store)
    if isinstance(model, Encoder):
        return ImportedModel(Program(), model.context, model.vocabulary, encoder=import_encoder(model, "target"))
    imported = _import_loop(request, model)
    if not model.vision or request.calibrating:
        return imported
    try:
        tower = model.vision.tower(WeightScope("vision", tower_quantization(request.quantization)))
        return replace(imported, encoder=import_encoder(tower, "vision"), whole_rows=model.vision.whole_rows)
    except GorgonError as error:  # the text does not need the tower
        return replace(imported, image_refusal=str(error))


def import_encoder(encoder: Encoder, origin: Origin) -> ImportedEncoder:
    program = Program()
    with program.entry_point(ENCODE) as g:
        g.publish(ENCODED, encoder.forward(g))
    return ImportedEncoder(program, origin, encoder.rows, encoder.outputs or encoder.rows)


def _import_loop(request: LibraryRequest, model: Decoder) -> ImportedModel:
    program = Program(request.calibrating)
    shape = request.drafter
    if shape is None:
        tap_layers = usual_taps(len(model.layers))
        entry_points.add_loop(program, model, tap_layers)
        entry_points.add_planner(program)
        return ImportedModel(program, model.context, model.vocabulary, tap_layers)

    if "draft" in request.untied:
        shape = replace(shape, options={**shape.options, "config": _untied(shape.options["config"])})
    drafter = build_drafter(shape, model, request.quantization)
    tap_layers = drafter.tap_layers or usual_taps(len(model.layers))
    entry_points.add_loop(program, model, tap_layers, drafter)
    description = entry_points.add_drafter(program, drafter, shape.kind)
    entry_points.add_planner(program, drafter)
    return ImportedModel(program, model.context, model.vocabulary, tap_layers, description)


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    return {**config, "tie_word_embeddings": False}
