"""Mamba-2's update of a float32 state by several tokens, against a Triton kernel.

A chain is simply applied. A draft must be able to stop at any token: Triton then keeps every token's state, as SGLang
does, and Gorgon verifies and keeps the accepted half for its next step. Each side runs one CUDA graph over 32
layers' states, which together do not fit the cache.
"""

import itertools
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.gpu.common import alternate, compile_library, copy_bandwidth, lay_out, random_weight, ratio
from gorgon.formats.bundle import ModelFiles
from gorgon.formats.manifest import Manifest
from gorgon.formats.tensor_file import write_tensor_file
from gorgon.runtime.backends.cuda.driver import find_gpu
from gorgon.runtime.backends.cuda.library import CudaLibrary

HEADS, WIDTH, DEPTH, LAYERS, ROUNDS = 64, 64, 128, 32, 5
BATCHES, TOKENS = (1, 4, 16, 64, 256), (4, 8)
ROWS, STATE = max(BATCHES) * max(TOKENS), HEADS * WIDTH * DEPTH
INPUTS = {"x": HEADS * WIDTH, "dt": HEADS, "B": DEPTH, "C": DEPTH, "z": HEADS * WIDTH}
WEIGHTS = {"A": np.linspace(-2, -0.1, HEADS), "D": np.linspace(0.5, 1.5, HEADS), "dt_bias": np.linspace(-1, 1, HEADS)}


def compile_libraries(folder: Path, target: str) -> None:
    limits = {"sequences": max(BATCHES), "max_rows": ROWS, "max_outputs": ROWS}
    compile_library(folder, {"model_type": "mamba2"}, "f16", target, _bare_recurrences(), **limits)


def _bare_recurrences() -> Any:
    """The engine's own recurrence, with nothing around it."""
    from gorgon.compiler.graph import HostTensor, Program
    from gorgon.compiler.importer import ImportedModel
    from gorgon.compiler.layers.recurrence import Columns, Recurrence
    from gorgon.compiler.layers.weights import WeightScope
    from gorgon.tir_kernels.ops.rules import SelectiveUpdate
    from gorgon.tir_kernels.ops.trees import Choose, Plant

    program = Program()
    scope = WeightScope("target", "f16")
    program.tensors |= {name: HostTensor(name, "state", "float32", ("max_rows", size)) for name, size in INPUTS.items()}
    weights = {name: scope.constant(name, tuple(values.tolist())) for name, values in WEIGHTS.items()}
    layers = [Recurrence(f"layer{index}", SelectiveUpdate(HEADS, WIDTH, DEPTH), weights) for index in range(LAYERS)]
    with program.entry_point("plant") as g:
        g.call(Plant(shift=0))
    with program.entry_point("choose") as g:
        g.call(Choose())
    with program.entry_point("verify") as g:
        results = [layer(g, **{name: Columns(g.published(name)) for name in INPUTS}) for layer in layers]
        g.publish("y", results[-1])
    with program.entry_point("commit") as g:
        for layer in layers:
            layer.commit(g)
    return ImportedModel(program, context=256, vocabulary=32)


def open_library(folder: Path) -> CudaLibrary:
    manifest, weights = Manifest.read(folder), folder / "weights.safetensors"
    arrays = {recipe.name: random_weight(recipe) for recipe in manifest.recipes}
    write_tensor_file(
        weights, [(name, "float32", array.shape) for name, array in arrays.items()], iter(arrays.values()), {}
    )
    files = ModelFiles("state update", manifest, folder / manifest.library_file, (weights,), folder)
    library = CudaLibrary(find_gpu(), files, {"recurrent": max(BATCHES)})
    library.state.state_table[:] = np.arange(max(BATCHES))
    return library


def our_seconds(library: CudaLibrary, batch: int, tokens: int, drafted: bool) -> float:
    if not drafted:
        lay_out(library, batch, start=1, chain=tokens)
        library.state.accepted_count[:batch] = 1
        library.call("commit", batch)  # drops what an earlier draft kept
        return library.call("verify", batch)() / LAYERS
    for entry in range(batch):
        library.state.batch_hints[entry, : tokens - 1] = [(node + 2, node) for node in range(tokens - 1)]
        library.state.accepted_rows[entry, :tokens] = np.arange(tokens) + entry * tokens
    library.state.accepted_count[:batch] = tokens // 2
    lay_out(library, batch, start=1, chain=1, budget=tokens - 1, hint_count=tokens - 1)
    assert library.state.row_count[0] == batch * tokens
    return sum(wait() for wait in [library.call(entry, batch) for entry in ("verify", "commit")]) / LAYERS


class Peer:
    def __init__(self, inputs: dict[str, np.ndarray]) -> None:
        self._given = {
            name: torch.tensor(values, dtype=torch.float32, device="cuda")
            for name, values in (inputs | WEIGHTS).items()
        }
        self._states, self._trail = (
            torch.zeros(LAYERS, max(BATCHES), STATE, device="cuda"),
            torch.empty(ROWS * STATE, device="cuda"),
        )
        self.y = torch.empty(ROWS, HEADS * WIDTH, device="cuda")

    def update(self, batch: int, tokens: int, drafted: bool) -> None:
        from benchmarks.gpu.triton_update import update

        for layer, states in enumerate(self._states):
            trail = self._trail[layer * batch * tokens % ROWS * STATE :]
            sizes = {"batch": batch, "tokens": tokens, "HEADS": HEADS, "WIDTH": WIDTH, "DEPTH": DEPTH, "TRAIL": drafted}
            update[lambda meta: (WIDTH // meta["COLUMNS"], HEADS, batch)](
                states[:batch], trail, **self._given, y=self.y, **sizes
            )

    def timer(self, *case: Any) -> Any:
        self.update(*case)
        graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.graph(graph):
            self.update(*case)

        def seconds() -> float:
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1e3 / LAYERS

        return seconds


def run(folder: Path) -> None:
    bandwidth, library, rng = copy_bandwidth(), open_library(folder), np.random.default_rng(0)
    inputs = {name: rng.standard_normal((ROWS, size), np.float32) for name, size in INPUTS.items()}
    for name, values in inputs.items():
        library[name][:] = values
    peer, largest = Peer(inputs), (max(BATCHES), max(TOKENS))
    for drafted in (False, True):  # the second starts from the states that the first left
        our_seconds(library, *largest, drafted)
        peer.update(*largest, drafted)
        expected = peer.y.cpu().numpy()
        error = np.linalg.norm(library["y"][:] - expected) / np.linalg.norm(expected)
        print(f"state update: relative L2 against Triton {error:.1e}")
    for drafted, tokens, batch in itertools.product((False, True), TOKENS, BATCHES):
        case = (batch, tokens, drafted)
        times = alternate({"Gorgon": partial(our_seconds, library, *case), "Triton": peer.timer(*case)}, ROUNDS)
        least = 4 * batch * (2 * STATE + tokens * (sum(INPUTS.values()) + HEADS * WIDTH)) / bandwidth
        sides = [
            f"{name} {median(own) * 1e6:6.1f} us ({least / median(own):4.0%} of copy)" for name, own in times.items()
        ]
        gain = ratio(times["Triton"], times["Gorgon"])
        print(f"  {'draft' if drafted else 'chain'} of {tokens}, batch {batch:3}: {', '.join(sides)}, {gain:.2f}x")
    library.close()
