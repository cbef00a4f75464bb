"""`gorgon verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from gorgon.support.files import expand_home


def verify(bundle: Annotated[Path, Argument(help="A folder made by `gorgon compile` or `gorgon package`.")]) -> None:
    """Hash every file of a bundle, and name those that are damaged or missing."""
    from gorgon.formats.bundle import verify_bundle

    count = verify_bundle(expand_home(bundle))
    print(f"All {count} files of {bundle} are intact")
