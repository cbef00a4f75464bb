"""Real prompts: Gorgon as it comes against llama-server as it comes, and each drafter against plain decoding."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks.alternating import VERSUS, Versus
from benchmarks.llama_cpp import FORMATS
from benchmarks.page import Table
from benchmarks.settings import SMALLEST_MODEL, Settings, short_name
from gorgon import Engine
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.evaluation.prompts import Prompt, read_prompts
from gorgon.evaluation.speed import compare
from gorgon.packaging.jit.heads import find_drafter

ANSWER_TOKENS = 64
GAIN = ("prompts", "speed-up", "in the worst category", "tokens per step", "answers equal to plain ones")
_LONGEST_PROMPT = 1000  # characters, for the large model, whose prefills would otherwise take most of the time
_TEMPERATURE = 0.7

Report = dict[str, dict[str, Any]]


def write_random_heads(model: str, folder: Path) -> None:
    """Writes the shipped heads with their weights shuffled."""
    found = find_drafter(Checkpoint.open(model), "auto", None)
    if found is None:
        raise SystemExit(f"{model} has no heads to shuffle")
    heads, generator = found[0], np.random.default_rng(0)
    tensors = {name: heads.read(name) for name in heads.shapes}
    for values in tensors.values():
        if values.ndim == 2:
            generator.shuffle(values.reshape(-1))
    save_file(tensors, folder / "model.safetensors")
    shutil.copy(heads.folder / "config.json", folder)


def gain_cells(report: Report) -> list[str]:
    """Returns the cells of `GAIN`."""
    whole = report["(all)"]
    worst = min(figures["speed_up"] for name, figures in report.items() if not name.startswith("("))
    speed_ups = [f"{whole['speed_up']:.2f}x", f"{worst:.2f}x"]
    return [str(whole["prompts"]), *speed_ups, f"{whole['tokens_per_step']:.2f}", str(whole["identical_answers"])]


def _drafters(model: str, quantization: str, scratch: Path) -> dict[str, tuple[str, Any]]:
    """Returns `speculation` and `draft` for each row of a model and a precision. The default comes first."""
    drafters: dict[str, tuple[str, Any]] = {"`auto`": ("auto", None)}
    if not find_drafter(Checkpoint.open(model), "auto", None):
        drafters[f"{short_name(SMALLEST_MODEL)} as a draft model"] = ("model", SMALLEST_MODEL)
    elif quantization == "q8":
        write_random_heads(model, scratch)
        drafters |= {"chained heads alone": ("medusa", None), "`auto` with random heads": ("auto", scratch)}
    return drafters


def _compare_with_peer(
    settings: Settings, gguf: Path, plain: Engine, engines: list[Engine], prompts: list[Prompt]
) -> tuple[list[Report], float]:
    """Also returns llama-server's speed. It answers each prompt right after Gorgon's engines have."""
    answers = []
    with settings.peer.server(gguf) as server:

        def ask_peer(prompt: Prompt) -> None:
            answers.append(server.decode(plain.tokenizer.encode_chat(prompt.messages), ANSWER_TOKENS))

        reports = compare(plain, engines, prompts, {"max_tokens": ANSWER_TOKENS}, ask_peer)
    tokens, seconds = map(sum, zip(*answers, strict=True))
    return reports, tokens / seconds


def chat(settings: Settings) -> Iterator[Table]:
    versus = []
    gains = []
    for model, quantization in product(settings.models, FORMATS):
        prompts = read_prompts(settings.prompts, settings.rounds(1))
        if model == settings.large_model:
            prompts = [prompt for prompt in prompts if len(str(prompt.messages)) < _LONGEST_PROMPT][::2]
        gguf = settings.peer.gguf(model, quantization)
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            drafters = _drafters(model, quantization, scratch)
            plain, *engines = (
                stack.enter_context(settings.engine(model, quantization, speculation, draft=draft))
                for speculation, draft in [("off", None), *drafters.values()]
            )
            reports, theirs = _compare_with_peer(settings, gguf, plain, engines, prompts)
            named = dict(zip(drafters, reports, strict=True))
            if (model, quantization) == (settings.model, "q8"):
                options = {"max_tokens": ANSWER_TOKENS, "temperature": _TEMPERATURE}
                [named[f"`auto` at temperature {_TEMPERATURE}"]] = compare(plain, engines[:1], prompts, options)
        ours = reports[0]["(all)"]["tokens_per_second"]
        versus.append(Versus(ours, theirs, ours / theirs).row("chat with default settings", model, quantization))
        gains += [[short_name(model), quantization, name, *gain_cells(report)] for name, report in named.items()]
        yield Table("chat", VERSUS, versus)
        yield Table("speculation", ("model", "precision", "drafter", *GAIN), gains)
