"""The MTP layers inside checkpoints, and heads and draft models with families other than Llama."""

import copy
import shutil
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from gorgon import Engine, GorgonError
from gorgon.cache import Cache
from gorgon.compiler.importer import import_model
from gorgon.packaging.bundle import complete_bundle, write_bundle
from gorgon.packaging.jit.build import ModelBuild
from tests.support import tiny
from tests.support.drafters import layouts
from tests.support.drafters.watching import watch
from tests.support.families.cases_dense import GEMMA2, GRANITE, MIMO, PHI, PHI3, QWEN35
from tests.support.families.cases_experts import QWEN3_NEXT, QWEN35_MOE
from tests.support.families.cases_moe import QWEN2_MOE
from tests.support.families.cases_recurrent import CASES as RECURRENT
from tests.support.families.running import load

# A drafter shares the target's sampling noise, so at this heat even a random one is often right.
HOT = {"max_tokens": 20, "ignore_eos": True, "temperature": 2.5, "seed": 7}
PROMPTS = [tiny.prompt(1, 11), tiny.prompt(55, 12), tiny.prompt(140, 13)]
CUT = 160
[MAMBA2] = (case for case in RECURRENT if case.name == "mamba2")
MTP_NAMES = {
    MIMO: {
        "block": "model.mtp_layers.0",
        "token_norm": "model.mtp_layers.0.token_layernorm",
        "hidden_norm": "model.mtp_layers.0.hidden_layernorm",
        "projection": "model.mtp_layers.0.input_proj",
        "final_norm": "model.mtp_layers.0.final_layernorm",
    },
    QWEN35: {
        "block": "mtp.layers.0",
        "token_norm": "mtp.pre_fc_norm_embedding",
        "hidden_norm": "mtp.pre_fc_norm_hidden",
        "projection": "mtp.fc",
        "final_norm": "mtp.norm",
    },
}
MTP_NAMES |= dict.fromkeys([QWEN35_MOE, QWEN3_NEXT], MTP_NAMES[QWEN35])


@dataclass
class OwnMtp:
    """The block is a copy of transformers' own text model, cut to one attention layer."""

    target: torch.nn.Module
    hidden_first: bool

    def __post_init__(self):
        self.text = self.target.get_decoder()
        self.stack, size = copy.deepcopy(self.text), self.text.config.hidden_size
        self.stack.layers = self.stack.layers[1:2]
        self.stack.config.layer_types, self.stack.config.num_hidden_layers = ["full_attention"], 1
        norms = {name: copy.deepcopy(self.text.norm) for name in ("token_norm", "hidden_norm")}
        projection = torch.nn.Linear(2 * size, size, bias=False)
        parts = {**norms, "projection": projection, "block": self.stack.layers[0], "final_norm": self.stack.norm}
        self.parts = tiny.randomise(torch.nn.ModuleDict(parts), 5)
        # Stacks of experts were taken for vectors, whose mean is one.
        for stack in (each for each in self.parts.parameters() if each.ndim == 3):
            stack.data -= 1

    def tensors(self, names):
        split = ((name.split(".", 1), tensor) for name, tensor in self.parts.state_dict().items())
        return {f"{names[part]}.{rest}": tensor for (part, rest), tensor in split}

    def __call__(self, text, path):
        hidden = self.text(torch.tensor([text[:-1]]), use_cache=False).last_hidden_state[0]
        tokens = self.text.embed_tokens.weight[[*text[1:], *path]]
        while len(hidden) <= len(tokens):
            both = [self.parts.token_norm(tokens[: len(hidden)]), self.parts.hidden_norm(hidden)]
            x = self.parts.projection(torch.cat(both[::-1] if self.hidden_first else both, -1))
            hidden = torch.cat([hidden, self.stack(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, -1:]])
        return self.target.lm_head(hidden[-1])


@pytest.fixture(scope="module")
def with_mtp(saved, tmp_path_factory):
    def save(case):
        model, plain = saved(case)
        folder = shutil.copytree(plain, tmp_path_factory.mktemp("mtp") / "model")
        layer, path = OwnMtp(model, hidden_first=case is MIMO), folder / "model.safetensors"
        save_file(
            {name: value.clone() for name, value in (load_file(path) | layer.tensors(MTP_NAMES[case])).items()}, path
        )
        return folder, layer

    return save


@torch.no_grad()
def check_drafter(folder, reference, **options):
    with load(folder) as plain:
        expected = [output.token_ids for output in plain.generate_many(PROMPTS, **HOT)]
    with Engine(folder, "f32", draft_rows=8, threads=1, context_window_size=512, **options) as engine:
        seen = watch(engine)
        assert [output.token_ids for output in engine.generate_many(PROMPTS, **HOT)] == expected
        again = engine.generate(PROMPTS[2], **{**HOT, "seed": HOT["seed"] + 2})
    assert again.token_ids == expected[2] and again.cached_tokens > 0
    assert any(1 < gained <= depth for gained, depth in seen.accepted)
    checked = [draft for draft in seen.drafts if len(draft[1]) < 3][::5]
    assert {len(path) for _, path, _ in checked} == {0, 1, 2}
    for text, path, logits in checked:
        np.testing.assert_allclose(logits, reference(text, path), atol=1e-3, err_msg=f"{len(text)} + {path}")


@pytest.mark.parametrize(("case", "speculation"), [(MIMO, "mtp"), (QWEN35, "auto")], ids=["mimo", "qwen3_5"])
def test_a_checkpoints_own_mtp_layer_drafts(with_mtp, case, speculation):
    check_drafter(*with_mtp(case), speculation=speculation)


@pytest.mark.slow
@pytest.mark.parametrize("case", [QWEN35_MOE, QWEN3_NEXT], ids=lambda case: case.name)
def test_an_mtp_layer_with_experts_drafts(with_mtp, case):
    check_drafter(*with_mtp(case), speculation="auto")


@pytest.mark.parametrize("case", MTP_NAMES, ids=lambda case: case.name)
def test_an_mtp_layer_that_only_the_config_declares_is_not_used(saved, with_mtp, case):
    folder = saved(case)[1]
    assert ModelBuild.make(folder).request.drafter is None
    assert ModelBuild.make(with_mtp(case)[0], speculation="lookup").request.drafter is None
    with pytest.raises(GorgonError, match="holds no MTP layer"):
        Engine(folder, speculation="mtp")


def test_an_mtp_layer_goes_into_a_bundle_compiled_from_the_config(with_mtp, tmp_path):
    folder, _ = with_mtp(MIMO)
    with load(folder) as plain:
        expected = plain.generate(PROMPTS[1], **HOT).token_ids
    write_bundle(ModelBuild.make(folder, "f32", weights=False), tmp_path / "bundle", library_only=True)
    complete_bundle(str(folder), tmp_path / "bundle")
    shutil.rmtree(folder)
    with Engine(tmp_path / "bundle", speculation="mtp", draft_rows=6, threads=1) as engine:
        output = engine.generate(PROMPTS[1], **HOT)
    assert output.token_ids == expected and "drafter" in output.sources


def test_heads_that_share_the_output_layer_share_its_scale(saved, tmp_path):
    model, folder = saved(GRANITE)
    heads = layouts.WRITERS["medusa-tgi-shared"](model, tmp_path).logits
    check_drafter(folder, lambda *given: heads(*given) / model.config.logits_scaling, draft=tmp_path)


def test_heads_that_share_the_output_layer_share_its_cap(saved, tmp_path):
    model, folder = saved(GEMMA2)
    heads = layouts.eagle3(model, tmp_path, taps=(0, 1, 2), hidden_size=model.config.hidden_size).logits
    cap = model.config.final_logit_softcapping
    check_drafter(folder, lambda *given: cap * torch.tanh(heads(*given) / cap), draft=tmp_path)


def test_a_draft_model_with_a_window_serves_a_target_with_another(saved):
    model, draft = saved(GEMMA2)
    check_drafter(saved(PHI3)[1], lambda text, path: tiny.reference_logits(model, [*text, *path])[-1], draft=draft)


@pytest.mark.slow
def test_a_mixture_of_experts_drafts_for_a_model_without_attention(saved):
    model, draft = saved(QWEN2_MOE)
    check_drafter(saved(MAMBA2)[1], lambda text, path: tiny.reference_logits(model, [*text, *path])[-1], draft=draft)


@pytest.fixture
def cut(monkeypatch):
    """Makes tiny vocabularies worth cutting."""
    monkeypatch.setattr("gorgon.checkpoints.drafters.vocabulary._CUT_SIZES", {200: CUT})


def cut_of(folder):
    """Returns the ids that the cut keeps of the tiny tokenizer: the special and ASCII tokens, and the first others."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return sorted(sorted(range(tiny.TOKENS), key=lambda token: not tokenizer.decode([token]).isascii())[:CUT])


def test_a_tied_draft_model_with_more_padding_gets_the_default_cut(cut, tiny_folder, tmp_path):
    model = tiny.make_model(1, num_hidden_layers=1, vocab_size=300, tie_word_embeddings=True)
    model.model.norm.weight.data /= 8  # tied logits would be too far apart for the noise to matter
    kept = cut_of(tiny_folder)
    assert kept != list(range(CUT))
    draft = tiny.save(model, tmp_path)
    check_drafter(tiny_folder, lambda text, path: tiny.reference_logits(model, [*text, *path])[-1, kept], draft=draft)


@pytest.mark.slow
def test_the_cut_keeps_the_bias_of_an_output_layer(cut, saved):
    model, folder = saved(PHI)
    kept = cut_of(folder)
    check_drafter(folder, lambda text, path: tiny.reference_logits(model, [*text, *path])[-1, kept], draft=folder)


@pytest.mark.slow
def test_an_mtp_layer_gets_the_default_cut(cut, with_mtp):
    folder, layer = with_mtp(MIMO)
    kept = cut_of(folder)
    check_drafter(folder, lambda text, path: layer(text, path)[kept])


@pytest.mark.slow
def test_a_library_from_before_the_default_cut_is_completed_without_it(request, tiny_folder, tmp_path):
    draft = tiny.save(tiny.make_model(1, num_hidden_layers=1, vocab_size=260), tmp_path / "draft")
    write_bundle(ModelBuild.make(tiny_folder, "f32", draft=draft), tmp_path / "bundle")
    weights = tmp_path / "bundle" / "draft.safetensors"
    uncut = weights.read_bytes()
    weights.unlink()
    request.getfixturevalue("cut")
    assert ModelBuild.make(tiny_folder, "f32", draft=draft).request.drafter.vocabulary == CUT
    complete_bundle(str(tiny_folder), tmp_path / "bundle", str(draft))
    assert weights.read_bytes() == uncut


def test_the_cut_follows_an_edited_tokenizer(cut, with_mtp):
    folder, _ = with_mtp(MIMO)
    plan = ModelBuild.make(folder, "f32")
    manifest = mock.Mock(quantization="f32", recipes=list(import_model(plan.request).program.recipes.values()))

    def converted_cut():
        return load_file(plan.weights(Cache(), manifest, "draft"))["draft.vocabulary"][:CUT].tolist()

    assert converted_cut() == cut_of(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert converted_cut()[-1] == tiny.TOKENS


@pytest.mark.parametrize("quantization", ["f16", "q8", "q4"])
def test_a_draft_model_has_the_formats_of_a_q4_target(cut, tiny_folder, quantization):
    def formats(plan, file):
        recipes = import_model(plan.request).program.recipes.values()
        return [recipe.format for recipe in recipes if recipe.file == file and recipe.sources]

    drafted = formats(ModelBuild.make(tiny_folder, quantization, draft=tiny_folder), "draft")
    assert drafted == formats(ModelBuild.make(tiny_folder, "q4", "off"), "target")
    assert set(drafted) == {"vector", "q4", "q5", "q6"}


def test_a_recurrent_draft_model_is_refused(saved):
    with pytest.raises(GorgonError, match="a qwen3_5 model cannot be the draft"):
        Engine(saved(MIMO)[1], draft=saved(QWEN35)[1])
