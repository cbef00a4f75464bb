"""The compiled sampler against transformers' logits processors and torch.multinomial, on the same logits."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.alternating import Versus
from benchmarks.page import Table
from benchmarks.settings import Settings
from gorgon.compiler.backends import find_backend
from gorgon.compiler.build import compile_model
from gorgon.compiler.graph import HostTensor, Program
from gorgon.compiler.importer import ImportedModel
from gorgon.compiler.request import LibraryRequest
from gorgon.formats.backends import CPU
from gorgon.formats.bundle import ModelFiles
from gorgon.formats.manifest import Manifest
from gorgon.formats.state import Place
from gorgon.runtime.backends.cpu.library import CpuLibrary
from gorgon.tir_kernels.ops.sampler import gumbel_noise
from gorgon.tir_kernels.ops.sampling import Accept

BATCH = 40
VOCABULARY = 152064
HISTORY = 1024
ROUNDS = 9
TEMPERATURE = 0.3
TOP_K = 100
TOP_P = 0.9
PENALTY = 1.01
CHECKED_SEEDS = 10  # for each row, after the timing


def load_sampler(folder: Path, threads: int) -> CpuLibrary:
    """Compiles and loads a library whose only entry point is `accept`."""
    program = Program()
    program.tensors["logits"] = HostTensor("logits", "state", "float32", ("max_outputs", VOCABULARY))
    with program.entry_point("accept") as g:
        g.call(Accept(VOCABULARY), logits=g.published("logits"))
    target = find_backend(CPU).target("host")
    request = LibraryRequest({"model_type": "sampler"}, "f32", target, sequences=BATCH, max_rows=BATCH)
    compile_model(ImportedModel(program, HISTORY, VOCABULARY), request, folder)
    manifest = Manifest.read(folder)
    files = ModelFiles("sampler", manifest, folder / manifest.library_file, (), folder)
    return CpuLibrary(files, threads, blocks={})


def lay_out(library: CpuLibrary, history: np.ndarray) -> None:
    """Each sequence decodes one token, and has the slot, the row and the output of its own number."""
    state = library.state
    for name in ("batch_slot", "root_row", "root_output", "output_row", "output_entry"):
        library[name][:] = np.arange(BATCH)
    state.row_count[0] = BATCH
    state.output_count[0] = BATCH
    state.row_parent[:] = -1
    state.row_place[:, Place.SLOT] = np.arange(BATCH)
    state.row_place[:, Place.POSITION] = HISTORY - 1
    state.row_place[:, Place.SHARED] = HISTORY
    state.tree_size[:] = 1
    state.batch_samples[:] = 1
    state.tokens[:, :HISTORY] = history
    state.token_limit[0] = VOCABULARY
    state.temperature[:] = TEMPERATURE
    state.top_k[:] = TOP_K
    state.top_p[:] = TOP_P
    state.repetition_penalty[:] = PENALTY


def seconds(function: Callable[[], object]) -> float:
    time.sleep(0.05)  # lets the other side's threads go to sleep
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def tables(settings: Settings) -> Iterator[Table]:
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((BATCH, VOCABULARY), np.float32) * 2
    history = rng.integers(VOCABULARY, size=(BATCH, HISTORY))
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(PENALTY),
            transformers.TemperatureLogitsWarper(TEMPERATURE),
            transformers.TopKLogitsWarper(TOP_K),
            transformers.TopPLogitsWarper(TOP_P),
        ]
    )

    def theirs() -> np.ndarray:
        scores = processors(torch.from_numpy(history), torch.from_numpy(logits))
        torch.multinomial(scores.softmax(-1), 1)
        return scores.numpy()

    with tempfile.TemporaryDirectory() as folder:
        library = load_sampler(Path(folder), settings.threads)
        lay_out(library, history)
        library["logits"][:] = logits
        pairs = [
            (seconds(lambda: library.call("accept", BATCH)), seconds(theirs)) for _ in range(settings.rounds(ROUNDS))
        ]

        # With the same noise, their scores must give the same tokens.
        scores = theirs()
        same = True
        for seed in range(CHECKED_SEEDS):
            library.state.seed[:] = seed
            library.call("accept", BATCH)
            noise = gumbel_noise(library.state.seed[0], HISTORY, np.arange(VOCABULARY))
            same &= np.array_equal(library.state.accepted_tokens[:, 0], np.argmax(scores + noise, axis=1))
        library.close()

    if not same:
        raise SystemExit("under the same noise, Gorgon and transformers drew different tokens")
    times = Versus.of(pairs)
    row = [f"{times.ours * 1e3:.1f} ms", f"{times.theirs * 1e3:.1f} ms", f"{1 / times.ratio:.1f}x"]
    yield Table("sampler", ("Gorgon", "transformers", "speed-up"), [row])
