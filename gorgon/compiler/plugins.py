"""Model families and passes that other installed packages register through entry points.

[project.entry-points."gorgon.families"]
my_model = "my_package.family:build"      # the model_type, and a `build(config, store)`

[project.entry-points."gorgon.passes"]
MyPass = "my_package.passes:make_pass"    # a function that returns a TVM pass
"""

import functools
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gorgon.errors import GorgonError
from gorgon.support.files import one_line
from gorgon.support.sources import files_digest

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

FAMILIES = "gorgon.families"
PASSES = "gorgon.passes"


@functools.cache
def _installed() -> Any:
    from importlib.metadata import entry_points  # slow to import, and a bundle does not need it

    return entry_points()


def registered(group: str) -> dict[str, "EntryPoint"]:
    """Returns a group's entry points in the order of their names, without importing them."""
    return {each.name: each for each in sorted(_installed().select(group=group), key=lambda each: each.name)}


def load(entry_point: "EntryPoint") -> Any:
    try:
        return entry_point.load()
    except (ImportError, AttributeError) as error:
        raise _broken(entry_point, one_line(error)) from error


def plugin_digests(model_types: list[str]) -> dict[str, str]:
    """Returns, for a cache key, a digest of each package that takes part in compiling those families."""
    families = [each for name, each in registered(FAMILIES).items() if name in model_types]
    return {f"{each.name}={each.value}": _package_digest(each) for each in [*families, *registered(PASSES).values()]}


def _package_digest(entry_point: "EntryPoint") -> str:
    spec = importlib.util.find_spec(entry_point.module.partition(".")[0])
    if spec is None:
        raise _broken(entry_point, "its module is missing")
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    if not folders:
        module = Path(spec.origin or "")
        return files_digest([module], module.parent)
    return "".join(files_digest(sorted(folder.rglob("*.py")), folder) for folder in folders)


def _broken(entry_point: "EntryPoint", cause: str) -> GorgonError:
    return GorgonError(
        f"{entry_point.value}, registered as {entry_point.name!r} in {entry_point.group}, cannot be loaded ({cause}); "
        "install its package again, or uninstall it"
    )
