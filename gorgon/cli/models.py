"""`gorgon models`."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from gorgon.cli.flags import Adapter, Device, Draft, KvCache, Quantization, Speculation
from gorgon.errors import GorgonError

if TYPE_CHECKING:
    from gorgon.packaging.models.inventory import Inventory, Model
    from gorgon.packaging.models.parts import Part
    from gorgon.packaging.models.removal import Outcome

app = typer.Typer(help="List, fetch, update and remove the models on this machine.", no_args_is_help=True)

_SOURCE_HELP = "Remove only the download. The model goes on running from its converted weights."
_HEADS_HELP = "Also remove the heads that were trained for it, and its calibration."
_KINDS = ("download", "weights", "library", "heads", "calibration", "learned")  # the others are small, and summed up

_Names = Annotated[list[str], Argument(help="Each as `gorgon chat` takes it.", metavar="MODEL...")]
_OptionalNames = Annotated[list[str] | None, Argument(help="All by default.", metavar="[MODEL]...")]


@app.command("list")
def list_models(names: _OptionalNames = None) -> None:
    """Show each model's downloads, converted weights, libraries and heads, with their sizes."""
    from gorgon.packaging.models.inventory import Inventory

    inventory = Inventory()
    models = [inventory.find(name) for name in names] if names else inventory.listed()
    for model in models:
        print(f"{model.name}  {_size(model.parts)}  ({_state(model, inventory)})")
        for part in (part for kind in _KINDS for part in model.parts if part.kind == kind):
            is_shared = any(part in other.parts for other in inventory.listed() if other.name != model.name)
            print(f"  {_row(part)}{', shared' if is_shared else ''}")
        if others := [part for part in model.parts if part.kind not in _KINDS]:
            print(f"  {'other':11} {_size(others):>10}  {', '.join(sorted({part.kind for part in others}))}")
    total = _size(part for model in models for part in model.parts)
    print(f"{len(models)} model{'' if len(models) == 1 else 's'}, {total}")


@app.command()
def pull(
    names: _Names,
    quantization: Quantization = "auto",
    adapter: Adapter = None,
    kv_cache: KvCache = "auto",
    speculation: Speculation = "auto",
    draft: Draft = None,
    device: Device = "auto",
) -> None:
    """Download, compile and convert a model and its drafter, so that it starts at once, also offline."""
    for name in names:
        _prepare(
            name,
            quantization=quantization,
            adapter=adapter,
            kv_cache=kv_cache,
            speculation=speculation,
            draft=draft,
            device=device,
        )
        print(f"{name} is ready")


@app.command()
def update(names: _OptionalNames = None) -> None:
    """Move a model to the newest commit of its branch, convert it again, and remove what went stale."""
    from gorgon.packaging.models.inventory import Inventory
    from gorgon.packaging.models.updating import update_model

    inventory = Inventory()
    models = [inventory.find(name) for name in names] if names else [each for each in inventory.listed() if each.loads]
    failed = False
    for model in models:
        try:
            moves, outcomes = update_model(model, _prepare)
        except GorgonError as error:  # the other models are still worth updating
            print(f"error: {error}", file=sys.stderr)
            failed = True
            continue
        for move in moves:
            print(f"{move.name} has moved from commit {move.old_commit[:7]} to {move.new_commit[:7]}")
        _report(outcomes)
        print(f"{model.name} is up to date")
    if failed:
        raise typer.Exit(1)


@app.command()
def rm(
    names: _Names,
    source: Annotated[bool, Option("--source", "--source-only", help=_SOURCE_HELP)] = False,
    heads: Annotated[bool, Option("--heads", help=_HEADS_HELP)] = False,
) -> None:
    """Remove a model. Files that were given by path stay, and so does all that another model uses."""
    from gorgon.packaging.models.inventory import Inventory
    from gorgon.packaging.models.removal import remove_models, remove_sources
    from gorgon.packaging.models.updating import finish_converting

    if source and heads:
        raise GorgonError("--source removes only the download, and so no heads; leave out one of the two flags")
    inventory = Inventory()
    if source:
        for model in [inventory.find(name) for name in names]:
            finish_converting(model, inventory.cache, _prepare)
        inventory = Inventory()
    models = [inventory.find(name) for name in names]
    outcomes = remove_sources(inventory, models) if source else remove_models(inventory, models, heads)
    _report(outcomes)
    for model in models:
        if model.source and model.source.commit is None and _has_source(model):
            print(f"Left {model.name} alone, since it was given by path")
    print(f"Freed {_size(outcome.part for outcome in outcomes if not outcome.kept_because)}")


def _prepare(model: str, **settings: Any) -> None:
    """Loading the model chooses the device and the drafter as any later load will, and proves that it runs."""
    from gorgon.engine import Engine
    from gorgon.packaging.jit.vision import optional_tower

    with Engine(model, **settings) as engine:
        if engine.manifest.sees_images and (vision := engine.internals.library.files.vision):
            with optional_tower(engine.name):
                vision()


def _has_source(model: "Model") -> bool:
    from gorgon.checkpoints.sources import is_gone

    return not is_gone(model.name)


def _state(model: "Model", inventory: "Inventory") -> str:
    if not model.is_converted(inventory.cache):
        return "not ready"
    return "ready" if _has_source(model) else "ready, without its source"


def _report(outcomes: Iterable["Outcome"]) -> None:
    for outcome in outcomes:
        if outcome.part.kind not in _KINDS:
            continue
        if outcome.kept_because:
            print(f"Kept    {_row(outcome.part)}: {outcome.kept_because}")
        else:
            print(f"Removed {_row(outcome.part)}")


def _row(part: "Part") -> str:
    return f"{part.kind:11} {_size([part]):>10}  {part.label}"


def _size(parts: Iterable["Part"]) -> str:
    return f"{sum(part.size_bytes for part in set(parts)) / 1e6:.1f} MB"
