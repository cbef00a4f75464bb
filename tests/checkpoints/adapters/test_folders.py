"""An adapter's base, its text files, its identity, and what is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from gorgon.checkpoints.adapters import base_of, is_adapter
from gorgon.checkpoints.checkpoint import Checkpoint
from tests.checkpoints.adapters.training import refusal, set_options, train
from tests.support import tiny
from tests.support.hub import commit, mock_hub

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
COMMIT = "0123456789" * 4


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    train(tiny_model, folder)
    return folder


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "runs" / "adapter")


def change_tensors(folder, changes):
    path = folder / "adapter_model.safetensors"
    tensors = {name: each.clone() for name, each in (load_file(path) | changes).items() if each is not None}
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("options", "base"),
    [
        ({"base_model_name_or_path": "org/name"}, "org/name"),
        ({"base_model_name_or_path": "org/name", "revision": "v2"}, "org/name@v2"),
        ({"base_model_name_or_path": "gpt2"}, "openai-community/gpt2"),
        ({"base_model_name_or_path": f"/gone/hub/models--org--a-b/snapshots/{COMMIT}/"}, f"org/a-b@{COMMIT}"),
    ],
)
def test_a_base_on_the_hub(adapter, options, base):
    set_options(adapter, **options)
    assert base_of(adapter) == base


def test_an_adapter_on_the_hub_fetches_its_base_at_that_revision(adapter, tiny_folder, tmp_path, monkeypatch):
    def files(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    set_options(adapter, base_model_name_or_path="org/base", revision="v1")
    repos = {"org/lora": files(adapter), "org/base": {"config.json": "{}"}}
    with mock_hub(repos, tmp_path / "hub", monkeypatch) as hub:
        commit(hub, "org/base", files(tiny_folder), "v1")
        assert Checkpoint.open("org/lora").fingerprint() == Checkpoint.open(tiny_folder, adapter=adapter).fingerprint()


@pytest.mark.parametrize("path", ["models/tiny", "./models/tiny/", "../../models/tiny"])
def test_a_base_by_a_relative_path(adapter, tiny_folder, tmp_path, path):
    shutil.copytree(tiny_folder, tmp_path / "models" / "tiny")
    set_options(adapter, base_model_name_or_path=path)
    assert Checkpoint.open(adapter).base.folder == tmp_path / "models" / "tiny"


@pytest.mark.parametrize("path", [None, "", "/gone/model", "."])
def test_a_base_that_cannot_be_found(adapter, tiny_folder, path):
    set_options(adapter, base_model_name_or_path=path)
    assert "adapter=" in refusal(lambda: Checkpoint.open(adapter))
    assert Checkpoint.open(tiny_folder, adapter=adapter).shapes


def test_a_whole_model_with_an_adapters_files_beside_it_is_a_model(adapter, tiny_folder):
    shutil.copy(tiny_folder / "config.json", adapter)
    assert is_adapter(adapter)
    shutil.copy(tiny_folder / "model.safetensors", adapter)
    assert not is_adapter(adapter)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"peft_type": None}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"r": 0}, "r is 0"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "malformed"),
        ({"modules_to_save": "lm_head"}, "modules_to_save"),
    ],
    ids=str,
)
def test_options_are_refused_before_the_base_has_weights(adapter, tiny_folder, options, word):
    set_options(adapter, **options)
    message = refusal(lambda: Checkpoint.open(tiny_folder, weights=False, adapter=adapter))
    assert word in message
    assert "adapter_config.json" in message


@pytest.mark.parametrize(
    ("changes", "options", "word"),
    [
        ({f"{Q_PROJ}.lora_B.weight": None}, {}, "no lora_B"),
        ({f"{Q_PROJ}.lora_A.weight": torch.ones(4, 71)}, {}, "[4, 71]"),
        ({}, {"r": 8}, "[8, 70]"),
        ({}, {"use_dora": True}, "lora_magnitude_vector"),
        ({f"{Q_PROJ}.lora_magnitude_vector": torch.ones(200)}, {}, "lora_magnitude_vector"),
        ({f"{Q_PROJ.replace('.0.', '.7.')}.lora_A.weight": torch.ones(4, 70)}, {}, "layers.7"),
        ({"base_model.model.score.weight": torch.ones(2, 70)}, {}, "score"),
        ({"base_model.model.model.norm.weight": torch.ones(7)}, {}, "[7]"),
        ({"base_model.model.lm_head.weight": torch.ones(300, 70)}, {}, "300 tokens"),
        (
            {"base_model.model.lm_head.token_adapter.trainable_tokens_delta": torch.ones(1, 70)},
            {"trainable_token_indices": {"lm_head": [267]}},
            "token 267",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_does_not_fit_is_named(adapter, tiny_folder, changes, options, word):
    change_tensors(adapter, changes)
    set_options(adapter, **options)
    assert word in refusal(lambda: Checkpoint.open(tiny_folder, adapter=adapter).shapes)


def test_an_adapter_without_tensors(adapter, tiny_folder):
    path = adapter / "adapter_model.safetensors"
    save_file({}, path)  # as a sharded training run may leave it
    assert "no tensors" in refusal(lambda: Checkpoint.open(tiny_folder, adapter=adapter))
    path.unlink()
    assert path.name in refusal(lambda: Checkpoint.open(tiny_folder, adapter=adapter))


def test_identity_covers_the_adapter(adapter, tiny_folder, tmp_path):
    def identity(folder):
        checkpoint = Checkpoint.open(tiny_folder, adapter=folder)
        return checkpoint.stamp(), checkpoint.fingerprint()

    seen = [identity(None), identity(adapter)]
    assert identity(shutil.copytree(adapter, tmp_path / "copy"))[1] == seen[1][1]
    set_options(adapter, lora_alpha=7)
    seen.append(identity(adapter))
    change_tensors(adapter, {f"{Q_PROJ}.lora_A.weight": torch.ones(4, 70)})
    seen.append(identity(adapter))
    assert [len(set(values)) for values in zip(*seen, strict=True)] == [4, 4]


@pytest.mark.parametrize("template_in", ["nowhere", "its own file", "tokenizer_config.json"])
@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_the_adapters_text_files_come_before_the_bases(adapter, tiny_folder, has_tokenizer, template_in):
    if has_tokenizer:
        tokenizer = AutoTokenizer.from_pretrained(tiny_folder, chat_template=None)
        tokenizer.chat_template = None
        tokenizer.add_special_tokens({"eos_token": "<end>"})
        tokenizer.save_pretrained(adapter)
    if template_in == "its own file":
        (adapter / "chat_template.jinja").write_text("its own")
    elif template_in != "nowhere":
        settings = json.loads(((adapter if has_tokenizer else tiny_folder) / template_in).read_text())
        (adapter / template_in).write_text(json.dumps(settings | {"chat_template": "its own"}))
    checkpoint = Checkpoint.open(tiny_folder, adapter=adapter)
    merged = AutoTokenizer.from_pretrained(checkpoint.text_folder)
    assert merged.chat_template == (tiny.TEMPLATE if template_in == "nowhere" else "its own")
    assert merged.eos_token_id == (tiny.TOKENS if has_tokenizer else tiny.EOS)
    assert checkpoint.text_files()["generation_config.json"] == checkpoint.base.text_files()["generation_config.json"]
    assert (checkpoint.tokenizer_fingerprint() != checkpoint.base.tokenizer_fingerprint()) == has_tokenizer
