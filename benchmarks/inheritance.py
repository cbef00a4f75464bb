"""How much of its base model's tokens a step a GGUF or an adapter gets, with the drafter that it finds by itself."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.page import Table
from benchmarks.quality import articles
from benchmarks.settings import Settings, short_name
from gorgon.checkpoints.hub import locate
from gorgon.evaluation.prompts import read_prompts
from gorgon.evaluation.speed import loops

_ROWS = 8
_OPTIONS: dict[str, Any] = {"max_tokens": 96, "temperature": 0}
_LONGEST_PROMPT = 1000  # characters, which leaves out the articles that the adapter is trained on
_TYPES = ("Q8_0", "Q4_K_M")
_TRAINING_STEPS = 16
_TRAINING_TOKENS = 256  # in a step
_LEARNING_RATE = 3e-4


def train_adapter(settings: Settings, folder: Path) -> None:
    """Saves a LoRA of every linear layer, trained briefly on news articles."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    source = locate(settings.model)
    base = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    tokens = AutoTokenizer.from_pretrained(source)(articles(settings), return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], _LEARNING_RATE)
    for chunk in tokens.split(_TRAINING_TOKENS, dim=1)[:_TRAINING_STEPS]:
        model(chunk, labels=chunk).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def tokens_per_step(settings: Settings, model: str, **options: Any) -> tuple[float, str]:
    """Also returns the drafter's name. Only steps are counted, so the prompts run as one batch."""
    prompts = [each.messages for each in read_prompts(settings.prompts, 2) if len(str(each.messages)) < _LONGEST_PROMPT]
    with settings.engine(model, "auto", "auto", draft_rows=_ROWS, sharing="prefixes", **options) as engine:
        answers = [answer for answer in engine.generate_many(prompts, **_OPTIONS) if not loops(answer.token_ids)]
        rate = sum(len(answer.token_ids) - 1 for answer in answers) / sum(answer.steps for answer in answers)
        return rate, engine.manifest.drafter_name


def tables(settings: Settings) -> Iterator[Table]:
    rows = []
    with tempfile.TemporaryDirectory() as adapter:
        train_adapter(settings, Path(adapter))
        for model in settings.models:
            base, drafter = tokens_per_step(settings, model)
            copies = {kind: tokens_per_step(settings, str(settings.peer.gguf(model, kind))) for kind in _TYPES}
            if model == settings.model:
                copies["with an adapter"] = tokens_per_step(settings, model, adapter=adapter)
            for name, (rate, found) in copies.items():
                same = "yes" if found == drafter else f"no: {found or 'none'}"
                rows.append([short_name(model), name, same, f"{rate:.2f}", f"{base:.2f}", f"{rate / base:.0%}"])
    columns = ("model", "copy", "the base's drafter", "tokens a step", "the base's", "share")
    yield Table("inheritance", columns, rows)
