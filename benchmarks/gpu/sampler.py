"""The accept stage against transformers' logits processors and torch.multinomial, on the same logits."""

import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers

from benchmarks.gpu.common import alternate, compile_library, lay_out, random_engine, ratio, torch_seconds

BATCH, VOCABULARY, HISTORY, ROUNDS = 40, 152064, 1024, 50
TEMPERATURE, TOP_K, TOP_P, PENALTY = 0.3, 100, 0.9, 1.01
_SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}


def compile_libraries(folder: Path, target: str) -> None:
    compile_library(folder, {"model_type": "llama", "vocab_size": VOCABULARY, **_SIZES}, "f16", target)


def run(folder: Path) -> None:
    logits, history = torch.randn(BATCH, VOCABULARY) * 2, torch.randint(VOCABULARY, (BATCH, HISTORY))
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(PENALTY),
            transformers.TemperatureLogitsWarper(TEMPERATURE),
            transformers.TopKLogitsWarper(TOP_K),
            transformers.TopPLogitsWarper(TOP_P),
        ]
    )
    given = history.cuda(), logits.cuda()

    def theirs() -> float:
        return torch_seconds(lambda: torch.multinomial(processors(*given).softmax(-1), 1).cpu())

    with random_engine(folder) as engine:
        library = engine.internals.library
        settings = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P, "repetition_penalty": PENALTY}
        for name, value in settings.items():
            library[name][:BATCH] = value
        for slot, tokens in enumerate(history.numpy()):
            library.state.tokens[slot, :HISTORY] = tokens
        library["logits"][:BATCH] = logits.numpy()
        lay_out(library, BATCH, start=HISTORY - 1, chain=1)

        def ours() -> float:
            began = time.perf_counter()
            library.call("accept", BATCH)
            library.state.accepted_tokens[:BATCH]  # reading waits for the GPU
            return time.perf_counter() - began

        times = alternate({"ours": ours, "theirs": theirs}, ROUNDS)
        kept = processors(*given).isfinite().cpu().numpy()[np.arange(BATCH), library.state.accepted_tokens[:BATCH, 0]]
        kernels = median(library.call("accept", BATCH)() for _ in range(ROUNDS))
    mine, other = (median(seconds) * 1e6 for seconds in times.values())
    print(
        f"sampler, until the host has the tokens: Gorgon {mine:.0f} us ({kernels * 1e6:.0f} on the GPU), transformers "
        f"{other:.0f} us, {ratio(times['theirs'], times['ours']):.1f}x; all drawn from its set: {kept.all()}"
    )
