"""`gorgon convert`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gorgon.cli.flags import Adapter, Draft, Model


def convert(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", help="A folder made by `gorgon compile --library-only`.")],
    draft: Draft = None,
    adapter: Adapter = None,
) -> None:
    """Add a model's weights to its compiled library."""
    from gorgon.packaging.bundle import complete_bundle

    complete_bundle(model, output, draft, adapter)
    print(f"Wrote {output}")
