"""Libraries with random weights, and timing on a GPU."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from shutil import copytree, rmtree
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch
from tokenizers import Tokenizer, models

from gorgon import Engine
from gorgon.compiler.request import LibraryRequest
from gorgon.formats.backends import Target
from gorgon.formats.bundle import weight_origins
from gorgon.formats.manifest import WEIGHT_FILES, Manifest
from gorgon.formats.recipes import Recipe
from gorgon.formats.weights import PANEL, WEIGHT_FORMATS
from gorgon.formats.weights.base import pad
from gorgon.packaging.bundle import seal

_DEVIATION = 0.02
_POOL = 2**22


def compile_library(
    folder: Path, config: dict[str, Any], quantization: str, target: str, model: Any = None, **changes: Any
) -> None:
    from gorgon.compiler.build import compile_model
    from gorgon.compiler.importer import import_model

    rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    request = LibraryRequest(config, quantization, Target("cuda", (target,)), **changes)
    compile_model(model or import_model(request), request, folder)


@functools.cache
def _random_words(name: str, size: int) -> np.ndarray:
    """Whole blocks of that format. Converting 8 billion weights would take minutes, and run no differently."""
    rng, format = np.random.default_rng(0), WEIGHT_FORMATS[name]
    if format.input_packing == "float":
        return np.resize((rng.standard_normal(_POOL, np.float32) * _DEVIATION).astype(np.float16), size)
    blocks = rng.integers(-(2**31), 2**31, (_POOL // format.block_size, format.block_size), np.int32)
    integers = format.levels(np.arange(2**format.bits)) * format.spacing
    blocks[:, format.scales_start :].view(np.float16)[:] = _DEVIATION / integers.std()  # an offset is one step
    return np.resize(blocks, size)


def random_weight(recipe: Recipe) -> np.ndarray:
    dtype, shape = recipe.stored_type
    if recipe.values:
        return pad(np.array(recipe.values, np.float32), PANEL)
    if recipe.format in WEIGHT_FORMATS:
        return _random_words(recipe.format, int(np.prod(shape))).reshape(shape)
    return np.arange(shape[0], dtype=dtype) if recipe.format == "vocabulary" else np.ones(shape, dtype)


@contextmanager
def random_engine(library: Path, speculation: str = "off", **options: Any) -> Iterator[Engine]:
    manifest = Manifest.read(library)
    weights = {recipe.name: random_weight(recipe) for recipe in manifest.recipes}
    with tempfile.TemporaryDirectory() as temporary:
        bundle = copytree(library, Path(temporary) / "bundle")
        vocabulary = {f"{index} ": index for index in range(manifest.vocabulary)}
        Tokenizer(models.WordLevel(vocabulary, unk_token="0 ")).save(str(bundle / "tokenizer.json"))
        for origin in weight_origins(manifest):
            (bundle / WEIGHT_FILES[origin]).touch()
        seal(bundle, manifest)
        with mock.patch("gorgon.runtime.backends.cuda.library.map_weights", return_value=weights):
            engine = Engine(bundle, speculation=speculation, device="cuda", **options)
    with engine:
        yield engine


def lay_out(library: Any, count: int, **fields: Any) -> None:
    """A step of that many sequences, each in the slot of its number."""
    given = {"slot": np.arange(count), "outputs": 1, "samples": 1, "budget": 0, "hint_count": 0, "draft_start": -1}
    for name, value in {**given, **fields}.items():
        library[f"batch_{name}"][:count] = value
    library.state.length_limit[:count] = library.manifest.limits.context
    library.call("plant", count)
    library.call("choose", count)()


def torch_seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def alternate(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each side's measurements, taken in turn after a warm-up."""
    taken = [[measure() for measure in sides.values()] for _ in range(rounds + 1)][1:]
    return dict(zip(sides, map(list, zip(*taken, strict=True)), strict=True))


def ratio(above: list[float], below: list[float]) -> float:
    return median(a / b for a, b in zip(above, below, strict=True))


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written per second."""
    source = torch.randn(2**29, device="cuda")
    target = torch.empty_like(source)
    rate = (
        20 * source.nbytes / median(torch_seconds(lambda: [target.copy_(source) for _ in range(10)]) for _ in range(5))
    )
    print(f"{torch.cuda.get_device_name()}: copies {rate / 1e9:.0f} GB/s, torch {torch.__version__}")
    return rate
