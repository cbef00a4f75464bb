"""Opens a bundle: a folder that holds all that a model needs to run, and can be moved."""

import hashlib
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gorgon.errors import GorgonError
from gorgon.formats import verified
from gorgon.formats.backends import BACKENDS
from gorgon.formats.learned import LEARNED_FILE
from gorgon.formats.manifest import MANIFEST_FILE, WEIGHT_FILES, Manifest
from gorgon.formats.recipes import Origin
from gorgon.formats.tensor_file import TensorFile
from gorgon.support.files import expand_home, file_sha256

# In a packaged bundle, this tells an app which files to download, in a form that needs no JSON parser.
CHECKSUMS_FILE = "SHA256SUMS"
_CURE = "copy the bundle again, or rerun `gorgon compile`"


@dataclass(frozen=True)
class ModelFiles:
    """The parts of a bundle. In the JIT cache they lie in separate folders."""

    name: str
    manifest: Manifest
    library: Path
    weights: tuple[Path, ...]
    text: Path  # the folder of the tokenizer
    learned: Path | None = None  # what the learned drafter starts from
    vision: Callable[[], Path] | None = None  # gives the tower's weights, which it may first have to convert or check


def is_bundle(model: str | os.PathLike[str]) -> bool:
    folder = expand_home(model)
    has_manifest = os.path.exists(folder / MANIFEST_FILE)  # noqa: PTH110 - this never raises, whatever the name
    return has_manifest and any((folder / name).exists() for name in (*BACKENDS.values(), WEIGHT_FILES["target"]))


def no_compiler(model: str | os.PathLike[str]) -> GorgonError:
    """Returns the error to raise where a model would have to be compiled, and only bundles can run."""
    return GorgonError(
        f"{os.fspath(model)} is not a bundle, and this installation has no compiler; "
        "give a bundle's folder, or install the whole of Gorgon"
    )


def weight_origins(manifest: Manifest) -> tuple[Origin, ...]:
    """Returns the checkpoints that the library takes weights from at load. Each has one file in a bundle."""
    return ("target", "draft") if manifest.drafter else ("target",)


def open_bundle(folder: Path) -> ModelFiles:
    """Reads the manifest, and checks the files that it lists."""
    manifest = Manifest.read(folder)
    if WEIGHT_FILES["target"] not in manifest.files:
        raise GorgonError(f"{folder} holds a library without weights; add them with `gorgon convert MODEL -o {folder}`")
    if manifest.library_file not in manifest.files:
        raise GorgonError(
            f"{folder} was packaged for {manifest.platform}, where its code is part of the app; "
            'for Python, package it for the device "host"'
        )
    check_files(folder, manifest, manifest.files.keys() - {WEIGHT_FILES["vision"]})
    return files_in(folder, manifest)


def files_in(folder: Path, manifest: Manifest) -> ModelFiles:
    weights = tuple(folder / WEIGHT_FILES[origin] for origin in weight_origins(manifest))
    learned = folder / LEARNED_FILE if LEARNED_FILE in manifest.files else None
    vision = partial(_checked_vision_weights, folder.absolute(), manifest) if manifest.sees_images else None
    return ModelFiles(manifest.model, manifest, folder / manifest.library_file, weights, folder, learned, vision)


def _checked_vision_weights(folder: Path, manifest: Manifest) -> Path:
    name = WEIGHT_FILES["vision"]
    if not (name in manifest.files and (folder / name).exists()):
        raise GorgonError(f"{folder} has no weights for images; make a bundle that has with `gorgon compile`")
    check_files(folder, manifest, {name})
    return folder / name


def check_files(folder: Path, manifest: Manifest, names: Collection[str]) -> None:
    """Compares those files, each with its hash. That the weights matched is remembered."""
    for name, digest in manifest.files.items():
        if name in names and _fault(folder / name, digest, trust_records=True):
            if name in WEIGHT_FILES.values():
                TensorFile(folder / name)  # says more, such as that the file is cut short
            raise GorgonError(f"{folder / name} is missing or damaged; {_CURE}")


def verify_bundle(folder: Path) -> int:
    """Hashes every file, whatever is remembered, and returns their number. The error names each faulty one."""
    if not os.path.lexists(folder / MANIFEST_FILE):
        raise GorgonError(f"{folder / MANIFEST_FILE} is missing; give the folder of a bundle, or copy it again")
    manifest = Manifest.read(folder)
    if not manifest.files:
        raise GorgonError(f"{folder / MANIFEST_FILE} lists no hashes; give the folder of a bundle")
    digests = dict(manifest.files)
    if os.path.lexists(folder / CHECKSUMS_FILE):
        digests[CHECKSUMS_FILE] = hashlib.sha256(checksums(folder, manifest)).hexdigest()
    faults = []
    for name, digest in digests.items():
        if fault := _fault(folder / name, digest, trust_records=False):
            faults.append(f"{name} is {fault}")
    if faults:
        raise GorgonError(f"in {folder}, {', '.join(faults)}; {_CURE}")
    return len(digests) + 1  # the manifest holds its own checksum


def checksums(folder: Path, manifest: Manifest) -> bytes:
    """Returns the content of `CHECKSUMS_FILE`."""
    digests = {**manifest.files, MANIFEST_FILE: file_sha256(folder / MANIFEST_FILE)}
    return "".join(f"{digest}  {name}\n" for name, digest in digests.items()).encode()


def _fault(path: Path, digest: str, trust_records: bool) -> str | None:
    try:
        if not path.is_file():
            return "missing"
        if path.name in WEIGHT_FILES.values():
            return None if verified.matches(path, digest, trust_records) else "damaged"
        return None if file_sha256(path) == digest else "damaged"
    except OSError as error:
        return f"unreadable ({error.strerror})"
