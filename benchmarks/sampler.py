"""The compiled sampler against transformers' logits processors and torch.multinomial, on the same logits."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from types import SimpleNamespace

import numpy as np
import torch
import transformers

from gorgon.formats.state import Capacity
from gorgon.support.host import available_cores, default_isa
from gorgon.tir_kernels.dsl.maths import LOWEST
from gorgon.tir_kernels.ops.sampling import Accept
from tests.tir_kernels.harness import Library, Loop, lay_out

BATCH, VOCABULARY, HISTORY, ROUNDS = 40, 152064, 1024, 15
TEMPERATURE, TOP_K, TOP_P, PENALTY = 0.3, 100, 0.9, 1.01


def main() -> None:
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

    capacity = Capacity(BATCH, BATCH, HISTORY, VOCABULARY)
    state = Loop(capacity)
    library = Library(default_isa(), {"accept": Accept(VOCABULARY)}, capacity)
    kernel = library.kernels["accept"]
    lay_out(state, [(slot, HISTORY - 1, 1, [-1]) for slot in range(BATCH)])
    state.tokens[:, :HISTORY], state.batch_samples[:], state.repetition_penalty[:] = history, 1, PENALTY
    state.temperature[:], state.top_k[:], state.top_p[:] = TEMPERATURE, TOP_K, TOP_P
    work = np.zeros((BATCH, 2, VOCABULARY), np.float32)
    given = {**vars(state), "sequences": BATCH, "outputs": BATCH, "logits": logits, "work": work}
    arguments = [given[p.name] if p.shape is None else SimpleNamespace(array=given[p.name]) for p in kernel.parameters]
    call = partial(library.native.call, "test_accept", arguments)  # without the harness's copies and canaries

    def seconds(function: Callable[[], object]) -> float:
        time.sleep(0.05)  # lets the other side's threads go to sleep
        began = time.perf_counter()
        function()
        return time.perf_counter() - began

    with library.threads(available_cores()):
        pairs = [(seconds(call), seconds(theirs)) for _ in range(ROUNDS)]
    ours, other = (median(side) * 1e3 for side in zip(*pairs, strict=True))
    same = np.array_equal(work[:, 0] > LOWEST, np.isfinite(theirs()))
    ratio = median(second / first for first, second in pairs)
    print(f"Gorgon {ours:.1f} ms   transformers {other:.1f} ms   median ratio {ratio:.1f}x   same tokens kept: {same}")


if __name__ == "__main__":
    main()
