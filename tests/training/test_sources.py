"""Heads are trained for a GGUF or an adapter as for a checkpoint, and those inherit their base's."""

import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from transformers import AutoModelForCausalLM

from gorgon import Engine
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.packaging.jit.heads import local_drafter
from gorgon.training import run
from gorgon.training.base import Base
from gorgon.training.options import TrainingOptions
from tests.checkpoints.adapters.training import train
from tests.support import gguf_models, tiny
from tests.support.numerics import assert_close
from tests.training.support import torch_teacher


def test_heads_are_trained_through_the_engine_on_a_gguf_and_then_draft_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("GORGON_HOME", str(tmp_path / "home"))
    path = gguf_models.write(tmp_path / "model.gguf", *gguf_models.llama(Kind.Q4_1, hidden=64))
    options = TrainingOptions(str(path), tmp_path / "heads", minutes=0.03, device="cpu", draft_vocab=256, measure=False)
    assert run.train_heads(options).installed
    with Engine(path, draft_rows=4) as drafting, Engine(path, speculation="off") as plain:
        assert drafting.manifest.drafter_name == "the heads trained for model"
        first, second = (engine.generate("Once", max_tokens=24, ignore_eos=True) for engine in (drafting, plain))
    assert first.token_ids == second.token_ids


def test_the_torch_teacher_runs_an_adapter_as_peft_does(model, tmp_path):
    adapted = train(AutoModelForCausalLM.from_pretrained(model), tmp_path / "adapter")
    teacher = torch_teacher(Base(str(tmp_path / "adapter")))
    tokens = tiny.prompt(12)
    with torch.no_grad():
        assert_close(tiny.reference_logits(teacher.model, tokens), tiny.reference_logits(adapted, tokens), 1e-4)
    teacher.close()


def test_an_adapter_finds_the_heads_of_its_base(model, options, tmp_path):
    installed = run.train_heads(options).installed
    train(AutoModelForCausalLM.from_pretrained(model), tmp_path / "adapter")
    assert local_drafter(Checkpoint.open(tmp_path / "adapter")).checkpoint.folder == installed


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M", "IQ4_XS"])
def test_a_gguf_finds_the_heads_shipped_for_its_base(llama_cpp, real_model, kind):
    assert (
        local_drafter(Checkpoint.open(llama_cpp.gguf(real_model, kind))).name == f"the heads shipped for {real_model}"
    )
