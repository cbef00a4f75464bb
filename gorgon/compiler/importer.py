"""Imports a model and its drafter into Relax, once for all back ends and variants."""

from dataclasses import dataclass, replace
from typing import Any

from gorgon.compiler import entry_points
from gorgon.compiler.drafters import build_drafter
from gorgon.compiler.drafters.eagle3 import usual_taps
from gorgon.compiler.graph import Program
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models import build_model, mixed_layers
from gorgon.compiler.request import LibraryRequest
from gorgon.formats.manifest import DrafterInfo


@dataclass(frozen=True)
class ImportedModel:
    program: Program
    context: int  # the most that the model allows
    vocabulary: int
    tap_layers: tuple[int, ...] = ()  # the layers whose inputs `verify` publishes
    drafter: DrafterInfo | None = None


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
