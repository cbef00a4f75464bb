"""Mamba-2's and the gated delta rule's update of a float32 state by several tokens, against Triton kernels.

A chain is simply applied. A draft must be able to stop at any token: Triton then keeps every token's state, as SGLang
does, and Gorgon verifies and keeps the accepted half for its next step. Both take a prompt in chunks. Each side runs
one CUDA graph over 32 layers' states, which together do not fit the cache.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.gpu.common import alternate, compile_library, copy_bandwidth, lay_out, random_weight, ratio
from gorgon.formats.bundle import ModelFiles
from gorgon.formats.manifest import Manifest
from gorgon.formats.tensor_file import write_tensor_file
from gorgon.runtime.backends.cuda.driver import find_gpu
from gorgon.runtime.backends.cuda.library import CudaLibrary

LAYERS = 32
ROUNDS = 9
BATCHES = (1, 4, 16, 64, 256)
ROWS = 2048  # of the prompt, and of the largest batch
DEPTH = 128  # Mamba-2's state size, and the delta rule's key size


class Case(NamedTuple):
    batch: int
    tokens: int
    drafted: bool = False

    def __str__(self) -> str:
        return f"{'draft' if self.drafted else 'chain'} of {self.tokens:4}, batch {self.batch:3}"


PROMPT = Case(1, ROWS)


@dataclass(frozen=True)
class Shape:
    name: str
    heads: int
    key_heads: int
    width: int
    steps: tuple[tuple[int, bool], ...]  # the tokens of each kind of step, and whether they are a draft

    @property
    def is_delta(self) -> bool:
        return self.name == "delta"

    @property
    def columns(self) -> int:
        return self.heads * self.width

    @property
    def inputs(self) -> dict[str, int]:
        keys = self.key_heads * DEPTH
        if self.is_delta:
            return {"query": keys, "key": keys, "value": self.columns, "decay": self.heads, "beta": self.heads}
        return {"x": self.columns, "dt": self.heads, "B": keys, "C": keys, "z": self.columns}

    @property
    def weights(self) -> dict[str, np.ndarray]:
        ranges = {"A": (-2, -0.1), "dt_bias": (-1, 1), **({} if self.is_delta else {"D": (0.5, 1.5)})}
        return {name: np.linspace(*bounds, self.heads) for name, bounds in ranges.items()}

    @property
    def cases(self) -> list[Case]:
        return [*(Case(batch, *step) for step, batch in itertools.product(self.steps, BATCHES)), PROMPT]


SHAPES = (  # of Granite 4.0-H Micro, and of Qwen3.5 9B
    Shape("mamba2", heads=64, key_heads=1, width=64, steps=((4, False), (8, False), (4, True), (8, True))),
    Shape("delta", heads=32, key_heads=16, width=128, steps=((1, False), (4, True), (8, True))),
)


def compile_libraries(folder: Path, target: str) -> None:
    limits = {"sequences": max(BATCHES), "max_rows": ROWS, "max_outputs": ROWS}
    for shape in SHAPES:
        compile_library(folder / shape.name, {"model_type": shape.name}, "f16", target, _recurrences(shape), **limits)


def _recurrences(shape: Shape) -> Any:
    """The engine's own recurrence, with nothing around it."""
    from gorgon.compiler.graph import HostTensor, Program
    from gorgon.compiler.importer import ImportedModel
    from gorgon.compiler.layers.recurrence import Columns, Recurrence
    from gorgon.compiler.layers.weights import WeightScope
    from gorgon.tir_kernels.ops.rules import DeltaRule, SelectiveUpdate
    from gorgon.tir_kernels.ops.trees import Choose, Plant

    program = Program()
    scope = WeightScope("target", "f16")
    for name, size in shape.inputs.items():
        program.tensors[name] = HostTensor(name, "state", "float32", ("max_rows", size))
    weights = {name: scope.constant(name, tuple(values.tolist())) for name, values in shape.weights.items()}
    sizes = (shape.heads, shape.width, DEPTH, shape.key_heads)
    rule = DeltaRule(*sizes, scale=DEPTH**-0.5) if shape.is_delta else SelectiveUpdate(*sizes)
    layers = [Recurrence(f"layer{index}", rule, weights) for index in range(LAYERS)]
    with program.entry_point("plant") as g:
        g.call(Plant(shift=0))
    with program.entry_point("choose") as g:
        g.call(Choose())
    with program.entry_point("verify") as g:
        results = [layer(g, **{name: Columns(g.published(name)) for name in shape.inputs}) for layer in layers]
        g.publish("y", results[-1])
    with program.entry_point("commit") as g:
        for layer in layers:
            layer.commit(g)
    return ImportedModel(program, context=2 * ROWS, vocabulary=32)


def open_library(folder: Path, inputs: dict[str, np.ndarray]) -> CudaLibrary:
    manifest = Manifest.read(folder)
    weights = folder / "weights.safetensors"
    arrays = {recipe.name: random_weight(recipe) for recipe in manifest.recipes}
    specs = [(name, "float32", array.shape) for name, array in arrays.items()]
    write_tensor_file(weights, specs, iter(arrays.values()), {})
    files = ModelFiles("state update", manifest, folder / manifest.library_file, (weights,), folder)
    library = CudaLibrary(find_gpu(), files, {"recurrent": max(BATCHES)})
    library.state.state_table[:] = np.arange(max(BATCHES))
    for name, values in inputs.items():
        library[name][:] = values
    return library


def our_timer(library: CudaLibrary, case: Case, start: int = 1) -> Callable[[], float]:
    """Lays a step out, and returns what runs it. The commit that ends it is timed only for a draft."""
    batch, tokens, drafted = case
    if drafted:
        hints = np.array([(node + 2, node) for node in range(tokens - 1)])
        for entry in range(batch):
            library.state.batch_hints[entry, : tokens - 1] = hints
            library.state.accepted_rows[entry, :tokens] = np.arange(tokens) + entry * tokens
        lay_out(library, batch, start=start, chain=1, budget=tokens - 1, hint_count=tokens - 1)
    else:
        lay_out(library, batch, start=start, chain=tokens)
    library.state.accepted_count[:batch] = tokens // 2 if drafted else 1
    assert library.state.row_count[0] == batch * tokens

    def seconds() -> float:
        verify, commit = [library.call(entry, batch) for entry in ("verify", "commit")]
        times = (verify(), commit())
        return sum(times if drafted else times[:1]) / LAYERS

    return seconds


class Peer:
    def __init__(self, shape: Shape, inputs: dict[str, np.ndarray]) -> None:
        self._shape = shape
        given = inputs | shape.weights
        self._given = {name: torch.tensor(values, dtype=torch.float32, device="cuda") for name, values in given.items()}
        self._states = torch.zeros(LAYERS, max(BATCHES), shape.columns * DEPTH, device="cuda")
        self._trail = torch.empty(ROWS, shape.columns * DEPTH, device="cuda")
        self._factors = torch.empty(ROWS * shape.heads * 4, device="cuda")
        self._matrices = torch.empty(ROWS * shape.heads * 64, device="cuda")
        self.y = torch.empty(ROWS, shape.columns, device="cuda")

    def update(self, case: Case, layer: int) -> None:
        """Goes token by token."""
        from benchmarks.gpu.triton_update import delta_update, update

        shape = self._shape
        batch, tokens, drafted = case
        sizes = {"batch": batch, "tokens": tokens, "HEADS": shape.heads, "WIDTH": shape.width, "DEPTH": DEPTH}
        kernel, own = (delta_update, {"KEY_HEADS": shape.key_heads}) if shape.is_delta else (update, {})
        trail = self._trail[layer * batch * tokens % ROWS :]
        launch = kernel[lambda meta: (shape.width // meta["COLUMNS"], shape.heads, batch)]
        launch(self._states[layer, :batch], trail, **self._given, y=self.y, **sizes, **own, TRAIL=drafted)

    def prefill(self, layer: int) -> None:
        from benchmarks.gpu.triton_chunks import CHUNK, prepare, scan

        shape = self._shape
        names = ("query", "key", "value", "decay") if shape.is_delta else ("C", "B", "x", "dt")
        query, key, value, dt = (self._given[name] for name in names)
        beta, rate, bias, z, skip = map(self._given.get, ("beta", "A", "dt_bias", "z", "D"))
        work = (self._factors, self._matrices)
        chunks = ROWS // CHUNK.value
        sizes = {"HEADS": shape.heads, "KEY_HEADS": shape.key_heads, "DEPTH": DEPTH, "DELTA": shape.is_delta}
        prepare[chunks, shape.heads](query, key, dt, beta, rate, bias, *work, **sizes)
        launch = scan[lambda meta: (shape.width // meta["COLUMNS"], shape.heads)]
        launch(self._states[layer, 0], query, key, value, z, skip, *work, self.y, chunks, WIDTH=shape.width, **sizes)

    def outputs(self, run: Callable[[int], None], layer: int) -> np.ndarray:
        run(layer)
        return self.y.cpu().numpy()

    def timer(self, case: Case) -> Callable[[], float]:
        run = self.prefill if case == PROMPT else partial(self.update, case)
        run(0)
        graph = torch.cuda.CUDAGraph()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.graph(graph):
            for layer in range(LAYERS):
                run(layer)

        def seconds() -> float:
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1e3 / LAYERS

        return seconds


def _error(actual: np.ndarray, expected: np.ndarray) -> str:
    return f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.1e}"


def check(shape: Shape, library: CudaLibrary, peer: Peer) -> None:
    """Compares with Triton's scan by tokens. Each step starts from the states that the one before it left."""
    chunked = peer.outputs(peer.prefill, layer=1)
    errors = []
    for case in (PROMPT, Case(max(BATCHES), 8), Case(max(BATCHES), 8, drafted=True)):
        our_timer(library, case)()
        expected = peer.outputs(partial(peer.update, case), layer=0)
        errors.append(f"{_error(library['y'][:], expected)} in a {' '.join(str(case).split())}")
        if case == PROMPT:
            errors[-1] += f" (Triton's chunks {_error(chunked, expected)})"
    print(f"{shape.name}: relative L2 against Triton's scan by tokens {'; '.join(errors)}")


def check_invariance(library: CudaLibrary, inputs: dict[str, np.ndarray]) -> None:
    """The first sequence takes 12 tokens one by one, and then in two drafts in the largest batch."""

    def outputs(case: Case, position: int) -> np.ndarray:
        for name, values in inputs.items():
            library[name][: case.tokens] = values[position : position + case.tokens]
        our_timer(library, case, start=position)()
        return library["y"][: case.tokens]

    draft = Case(max(BATCHES), 8, drafted=True)
    alone = np.concatenate([outputs(Case(1, 1), position) for position in range(12)])
    drafted = np.concatenate([outputs(draft, 0)[:4], outputs(draft, 4)])
    print(f"  drafts in a batch have the bits of plain decoding: {np.array_equal(alone, drafted)}")


def run(folder: Path) -> None:
    bandwidth = copy_bandwidth()
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        inputs = {name: rng.standard_normal((ROWS, size), np.float32) for name, size in shape.inputs.items()}
        library = open_library(folder / shape.name, inputs)
        peer = Peer(shape, inputs)
        check(shape, library, peer)
        check_invariance(library, inputs)
        for case in shape.cases:
            times = alternate({"Gorgon": our_timer(library, case), "Triton": peer.timer(case)}, ROUNDS)
            floats = 2 * shape.columns * DEPTH + case.tokens * (sum(shape.inputs.values()) + shape.columns)
            least = 4 * case.batch * floats / bandwidth
            medians = {name: median(own) for name, own in times.items()}
            sides = [f"{name} {own * 1e6:6.1f} us ({least / own:4.0%} of copy)" for name, own in medians.items()]
            print(f"  {case}: {', '.join(sides)}, {ratio(times['Triton'], times['Gorgon']):.2f}x")
        library.close()
        del peer
        torch.cuda.empty_cache()
