"""Head training on a tiny random Llama. transformers is the teacher, except in the end-to-end test."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
import typer
from safetensors.torch import load_file, save_file
from torch.nn.functional import silu
from typer.testing import CliRunner

from gorgon.cli.train_heads import train_heads as command
from gorgon.errors import GorgonError
from gorgon.training import run, stages
from gorgon.training.base import Base
from gorgon.training.batches import Batcher, group
from gorgon.training.corpus import Corpus, Example, draft_vocabulary, split
from gorgon.training.data import UserData, read_data, user
from gorgon.training.distill import DEPTH_DISCOUNT, TEACHER_TEMPERATURE, Distiller
from gorgon.training.export import stored
from gorgon.training.heads import HEADS
from gorgon.training.options import KINDS, Options
from gorgon.training.torch_teacher import TorchTeacher
from gorgon.training.workspace import open_workspace
from gorgon.training.writer import SelfWriter, UserWriter, cut_loop

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCAB, HIDDEN, DEPTH, TAPS = 288, 64, 3, (2, 3, 4)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training") / "tiny"
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=HIDDEN,
        intermediate_size=64,
        num_hidden_layers=7,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=192,
        initializer_range=0.03,
        bos_token_id=0,
        eos_token_id=1,
    )
    llama = transformers.LlamaForCausalLM(config)
    with torch.no_grad():  # Peaked, and mostly a function of the last token, so that there is something to learn.
        llama.model.embed_tokens.weight *= 10
        llama.lm_head.weight *= 20
    llama.save_pretrained(folder)
    pieces = ["<|im_start|>", "<|im_end|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}))
    return folder


@pytest.fixture(scope="module")
def base(model):
    return Base(str(model))


def torch_teacher(base, *_, stop_ids=(1,)):
    return TorchTeacher(base.checkpoint.folder, stop_ids, 1.0, "cpu", torch.float32, 10**8)


@pytest.fixture(scope="module")
def teacher(base):
    return torch_teacher(base)


@pytest.fixture
def options(model, tmp_path, monkeypatch):
    monkeypatch.setenv("GORGON_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(run, "open_teacher", torch_teacher)
    return Options(str(model), tmp_path / "heads", minutes=0.02, device="cpu", draft_vocab=256, measure=False)


def random_examples(*lengths):
    rng = np.random.default_rng(0)
    return [Example(rng.integers(2, VOCAB, prompt + answer, np.int32), prompt) for prompt, answer in lengths]


def random_heads(base, kind, batch):
    torch.manual_seed(1)
    heads = HEADS[kind](base.shape(kind, DEPTH, None))
    heads.initialise(batch)
    for parameter in heads.parameters():
        parameter.detach().add_(torch.randn_like(parameter) * 0.1)
    return heads


def test_the_torch_teacher_decodes_as_transformers_does(base, model):
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    stop_ids = list(range(1, 12))  # Rows end at different steps, so the batch shrinks on the way.
    teacher = torch_teacher(base, stop_ids=stop_ids)
    teacher.cache_tokens = 400
    prompts = [example.tokens.tolist() for example in random_examples(*((n, 0) for n in (3, 20, 1, 9, 17, 5, 11, 2)))]
    answers = teacher.generate(prompts, [0.0] * len(prompts), 40, seed=0)
    assert len({len(answer) for answer in answers}) > 2
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = reference.generate(torch.tensor([prompt]), max_new_tokens=40, eos_token_id=stop_ids, pad_token_id=1)
        assert answer == expected[0, len(prompt) :].tolist()

    tokens = torch.tensor([prompts[1]])
    states = reference(tokens, output_hidden_states=True).hidden_states
    expected = torch.stack([states[i] for i in (-1, *TAPS)], 2)
    torch.testing.assert_close(teacher.features(tokens, [20], TAPS), expected, atol=1e-4, rtol=1e-4)

    drawn = np.array(teacher.generate([prompts[0]] * 3000, [1.5] * 3000, 1, seed=1))[:, 0]
    probabilities = (reference(torch.tensor([prompts[0]])).logits[0, -1] / 1.5).softmax(-1).detach().numpy()
    assert np.abs(np.bincount(drawn, minlength=VOCAB) / 3000 - probabilities).max() < 0.03


def rms(x, weight):
    return x / (x.square().mean() + 1e-6).sqrt() * weight


def mlp(w, prefix, x):
    return w[f"{prefix}.down_proj.weight"] @ (
        silu(w[f"{prefix}.gate_proj.weight"] @ x) * (w[f"{prefix}.up_proj.weight"] @ x)
    )


def draft_medusa(w, hidden, taps, embedded, t):
    return [hidden + silu(w[f"{i}.0.linear.weight"] @ hidden + w[f"{i}.0.linear.bias"]) for i in range(DEPTH)]


def draft_chained(w, state, taps, embedded, t):
    for token in embedded[t + 1 : t + 1 + DEPTH]:
        joined = torch.cat([rms(token, w["blocks.0.token_norm.weight"]), rms(state, w["blocks.0.state_norm.weight"])])
        state = state + w["blocks.0.fc.weight"] @ joined
        state = state + mlp(w, "blocks.0.mlp", rms(state, w["blocks.0.mlp_norm.weight"]))
        yield rms(state, w["blocks.0.output_norm.weight"])


def draft_eagle3(w, hidden, taps, embedded, t):
    """One row at a time with a growing cache: rows up to `t` take the model's features, later ones the last output."""
    keys, values, state = [], [], None

    def rotate(x, position):
        angles = (position * 10000 ** -(torch.arange(16) / 16)).repeat(2)
        return x * angles.cos() + torch.cat([-x[:, 16:], x[:, :16]], 1) * angles.sin()

    for position in range(min(t + DEPTH, len(embedded) - 1)):
        if position <= t:
            state = w["fc.weight"] @ taps[position].flatten()
        token = rms(embedded[position + 1], w["midlayer.input_layernorm.weight"])
        x = torch.cat([token, rms(state, w["midlayer.hidden_norm.weight"])])
        q, k, v = ((w[f"midlayer.self_attn.{name}_proj.weight"] @ x).view(-1, 32) for name in "qkv")
        keys.append(rotate(k, position).repeat_interleave(2, 0))
        values.append(v.repeat_interleave(2, 0))
        if position >= t:
            weights = (torch.einsum("hd,thd->ht", rotate(q, position), torch.stack(keys)) / 32**0.5).softmax(-1)
            mixed = torch.einsum("ht,thd->hd", weights, torch.stack(values))
            state = state + w["midlayer.self_attn.o_proj.weight"] @ mixed.flatten()
            state = state + mlp(w, "midlayer.mlp", rms(state, w["midlayer.post_attention_layernorm.weight"]))
            yield rms(state, w["norm.weight"])


@pytest.mark.parametrize(
    ("kind", "draft"), [("medusa", draft_medusa), ("chained", draft_chained), ("eagle3", draft_eagle3)]
)
@torch.no_grad()
def test_the_unrolled_pass_equals_drafting_step_by_step_from_the_saved_tensors(base, teacher, kind, draft):
    examples = random_examples((5, 9), (1, 4), (12, 7))
    batch = Batcher(teacher, TAPS, DEPTH, "cpu", torch.float32, 0)(examples)
    heads = random_heads(base, kind, batch)
    embedding, _ = base.matrices("cpu", torch.float32)
    unrolled, weights = heads(batch, embedding), heads.tensors(torch.arange(32))
    for b, example in enumerate(examples):
        tokens = torch.tensor(example.tokens).long()
        features = teacher.features(tokens[None], [len(tokens)], TAPS)[0]
        torch.testing.assert_close(batch.taps()[b, : len(tokens)], features[:, 1:], rtol=0.07, atol=1e-3)
        for row, t in enumerate(range(example.prompt_length - 1, len(tokens) - 2)):
            for depth, state in enumerate(draft(weights, features[t, 0], batch.taps()[b], embedding[tokens], t)):
                torch.testing.assert_close(unrolled[depth][b, row], state, atol=2e-4, rtol=1e-3)


def test_the_gradient_is_that_of_the_cross_entropy(base, teacher):
    examples = random_examples((5, 9), (2, 4))
    batch = Batcher(teacher, (), DEPTH, "cpu", torch.float32, 0)(examples)
    heads, token_map = random_heads(base, "chained", batch), torch.arange(64, VOCAB)
    embedding, output = base.matrices("cpu", torch.float32)
    states, terms, counted = heads(batch, embedding), [], 0
    for b, example in enumerate(examples):
        hidden = teacher.features(torch.tensor(example.tokens).long()[None], [], ())[0, :, 0]
        for depth in range(DEPTH):
            for row, label in enumerate(range(example.prompt_length + 1 + depth, len(example.tokens))):
                if example.tokens[label] >= 64:
                    target = (output[token_map] @ hidden[label - 1] / TEACHER_TEMPERATURE).softmax(-1)
                    logits = output[token_map] @ states[depth][b, row]
                    terms.append(-(target @ logits.log_softmax(-1)) * DEPTH_DISCOUNT**depth)
                    counted += depth == 0
    expected = torch.autograd.grad(sum(terms) / counted, list(heads.parameters()))
    Distiller(heads, embedding, output, token_map, 1.0).backward(batch)
    torch.testing.assert_close([p.grad for p in heads.parameters()], list(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_saves_and_installs_the_documented_files(base, options, tmp_path, kind):
    report = run.train_heads(replace(options, kind=kind, int8=kind == "eagle3"))
    weights_file = "medusa_lm_head.safetensors" if kind == "medusa" else "model.safetensors"
    assert report.installed == tmp_path / "home" / "heads" / base.fingerprint / kind
    for folder in (options.output, report.installed):
        assert sorted(path.name for path in folder.iterdir()) == ["config.json", weights_file]
    about = json.loads((report.installed / "config.json").read_text())["gorgon"]
    assert (about["kind"], about["base_model"], about["base_fingerprint"]) == (kind, "tiny", base.fingerprint)
    assert about["command"].startswith(f"gorgon train-heads tiny -o DIR --kind {kind} --minutes 0.02")
    assert len(about["training"]["accuracy"]["top1"]) == DEPTH
    tensors = load_file(report.installed / weights_file)
    assert not any(VOCAB in tensor.shape for tensor in tensors.values() if tensor.ndim == 2)
    if kind == "medusa":
        assert set(tensors) == {f"{i}.0.linear.{name}" for i in range(DEPTH) for name in ("weight", "bias")}
        assert len(about["token_map"]) == 256
    elif kind == "chained":
        assert tensors["token_map"].dtype == torch.int32
    else:
        assert (tensors["d2t"] + torch.arange(256)).tolist() == tensors["t2d"].nonzero()[:, 0].tolist()
        assert (tensors["fc.weight"].dtype, tensors["fc.weight_scale"].shape) == (torch.int8, (HIDDEN,))


@pytest.mark.parametrize("kind", ["chained", "eagle3"])
def test_heads_learn(base, teacher, kind):
    prompts = [example.tokens.tolist() for example in random_examples(*[(4, 0)] * 200)]
    answers = teacher.generate(prompts, [0.8] * 200, 17, seed=0)
    examples = [Example.of(p, a) for p, a in zip(prompts, answers, strict=True) if len(a) > 1]
    batcher = Batcher(teacher, TAPS, DEPTH, "cpu", torch.float32, 10**8)
    held_out, *batches = map(batcher, group(examples, 256))
    torch.manual_seed(0)
    heads = HEADS[kind](base.shape(kind, DEPTH, None))
    heads.initialise(batches[0])
    distiller = Distiller(heads, *base.matrices("cpu", torch.float32), torch.arange(VOCAB), 1.0)
    optimizer = stages.Optimizer(heads.parameters(), torch.float32)
    for step in range(60):
        distiller.backward(batches[step % len(batches)])
        optimizer.step(0.02 * (1 - step / 60))
    assert min(distiller.evaluate([held_out]).top4) > 0.25


def test_a_killed_run_resumes(options, capsys):
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    process = subprocess.Popen([sys.executable, "-m", __name__, options.model, str(options.output)], env=environment)
    state = options.output / ".training" / "training.pt"
    try:
        while not state.exists():
            assert process.poll() is None
            time.sleep(0.05)
        with pytest.raises(GorgonError, match="another run"):
            run.train_heads(options)
    finally:
        process.kill()
        process.wait()
    tally = torch.load(state)["tally"]
    examples = Corpus(state.parent / "corpus").read()
    with pytest.raises(GorgonError, match=r"different --kind.*--restart"):
        run.train_heads(replace(options, kind="medusa"))

    written = torch.load(state.parent / "writing.pt")["seconds"]
    report = run.train_heads(replace(options, minutes=(written + tally["seconds"] + 0.3) / 60))
    assert f"resuming at step {tally['steps']}" in capsys.readouterr().err
    assert report.training["steps"] > tally["steps"]
    assert report.training["examples"] == len(split(examples)[0])
    assert not state.parent.exists()


def test_a_run_says_when_it_replaces_shipped_heads(options, tmp_path, monkeypatch):
    first = run.train_heads(options)
    assert "Gorgon ships" not in str(first)
    shutil.copytree(first.installed, tmp_path / "shipped" / "heads")
    monkeypatch.setattr("gorgon.packaging.heads._SHIPPED", tmp_path / "shipped")
    second = run.train_heads(replace(options, output=tmp_path / "second"))
    assert "replace the heads that Gorgon ships" in str(second)


def test_another_models_folder_is_not_overwritten(options, model):
    with pytest.raises(GorgonError, match="holds another model"):
        run.train_heads(replace(options, output=model))
    with pytest.raises(GorgonError, match="cannot use"):
        run.train_heads(replace(options, output=model / "tokenizer.json"))


def test_restart_discards_an_unfinished_run(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_workspace(tmp_path, {"--depth": 1}, False) as workspace:
        (workspace.folder / "training.pt").write_bytes(b"cut")
        raise KeyboardInterrupt
    with pytest.raises(GorgonError, match="damaged"), open_workspace(tmp_path, {"--depth": 1}, False) as workspace:
        workspace.load("training")
    with open_workspace(tmp_path, {"--depth": 2}, True) as workspace:
        assert workspace.load("training") is None


def test_runs_share_a_corpus_and_record_no_paths(options, tmp_path):
    data = tmp_path / "prompts.txt"
    data.write_text("one\ntwo\nthree\n")
    first = run.train_heads(replace(options, corpus=tmp_path / "corpus", data=data))
    assert str(tmp_path) not in (options.output / "config.json").read_text()
    second = run.train_heads(replace(options, corpus=tmp_path / "corpus", write_minutes=0, minutes=0.001))
    assert first.training["examples"] == second.training["examples"] > 0


def test_the_model_writes_chats_and_long_prompts(base, teacher):
    writer = SelfWriter(teacher, base.tokenizer, 192, long_share=0.9)
    assert writer.closing == len("_\n_assistant\n")
    examples = [example for n in range(3) for example in writer.write(0, 30, random.Random(n))]
    assert all(len(example.tokens) <= 192 for example in examples)
    assert max(example.prompt_length for example in examples) > 100
    assert not any("{passage}" in writer.decode(example.prompt.tolist()) for example in examples)


def test_a_model_without_a_chat_template_continues_text(base, teacher, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes((base.checkpoint.folder / "tokenizer.json").read_bytes())
    examples = SelfWriter(teacher, type(base.tokenizer)(tmp_path), 192, 0.3).write(0, 8, random.Random(0))
    assert len(examples) == 8
    assert all(0 not in example.prompt for example in examples)


HI, ANSWER = [user("hi")], {"role": "assistant", "content": "hello"}


@pytest.mark.parametrize(
    ("name", "content", "chats"),
    [
        ("a.txt", "{braces}", [[user("{braces}")]]),
        ("a.txt", "\ufeffhi\r\n\r\n  \r\n{braces}", [HI, [user("{braces}")]]),
        ("a.jsonl", '\ufeff{"prompt": "hi"}\r\n\r\n"hi"\r\n{"turns": ["hi", "more"]}', [HI] * 3),
        ("a", '{"instruction": "a\u2028b", "input": "c"}', [[user("a\u2028b\n\nc")]]),
        ("a.jsonl", json.dumps({"messages": [*HI, ANSWER]}) + "\n" + json.dumps(HI), [[*HI, ANSWER], HI]),
        ("a.jsonl", '{"conversations": [{"from": "human", "value": "hi"}]}', [HI]),
        ("a.jsonl", '[{"role": "user", "content": [{"type": "text", "text": "hi"}]}]', [HI]),
        ("a.jsonl", '{"prompt": "hi\\ud800"}', [[user("hi?")]]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_data_files(tmp_path, name, content, chats, encoding):
    path = tmp_path / f"données {name}"
    path.write_bytes((content if encoding == "utf-8" else content.removeprefix("\ufeff")).encode(encoding))
    assert read_data(path).chats == chats


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "is empty"),
        (b'"hi"\n\n{"prompt": ', "line 3 is not JSON"),
        (b'"hi"\n{"other": 1}', "line 2: no prompt"),
        (b'{"prompt": 7}', "line 1: found 7"),
        (b'{"messages": "hi"}', "line 1: the messages"),
        (b'[{"role": "robot", "content": "hi"}]', "line 1: the role 'robot'"),
        (b'[{"role": "system", "content": "hi"}]', "line 1: the chat has no user"),
        (b'"hi"\n"\xff"', "line 2"),
        (b'"hi"\n' + '"hi"'.encode("utf-16-le"), "line 2: a zero byte"),
        pytest.param(b"[" * 100_000, "line 1 is nested too deeply", id="nesting"),
    ],
)
def test_bad_data_names_the_line(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(GorgonError, match=message):
        read_data(tmp_path / "a.jsonl")


def test_user_answers_are_kept_and_open_prompts_answered(base, teacher, tmp_path):
    records = [{"messages": [*HI, ANSWER, *HI]}, {"text": "x" * 150}, {"prompt": "y" * 500}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    writer = UserWriter(teacher, base.tokenizer, 192, read_data(tmp_path / "a.jsonl"))
    assert [writer.decode(example.answer.tolist()) for example in writer.given] == ["hello", "x" * 95, "x" * 53]
    assert writer.skipped == 1
    assert len(writer.write(0, 16, random.Random(0))) == 4
    assert writer.write(16, 16, random.Random(0)) is None


def test_bos_opens_each_piece_of_a_document_and_no_answer(base, teacher, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(base.checkpoint.folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("B $A", special_tokens=[("B", 0)])
    backend.save(str(tmp_path / "tokenizer.json"))
    writer = UserWriter(teacher, type(base.tokenizer)(tmp_path), 192, UserData([[*HI, ANSWER]], ["x" * 150]))
    assert [np.flatnonzero(example.tokens == 0).tolist() for example in writer.given] == [[0]] * 3


@pytest.mark.parametrize("name", ["lm_head.weight", "backbone.embedding.weight"])
def test_the_embedding_is_found_under_each_name_that_the_engine_reads(model, tmp_path, name):
    folder, table = shutil.copytree(model, tmp_path / "copy"), torch.randn(VOCAB, HIDDEN)
    save_file({name: table}, folder / "model.safetensors")
    assert all(torch.equal(matrix, table) for matrix in Base(str(folder)).matrices("cpu", torch.float32))


def test_corpus_helpers():
    assert cut_loop([1, 2] * 50) == [1, 2] * 8
    assert cut_loop(list(range(99))) == list(range(99))
    examples = [Example.of([n % 5], [9, 9, 9, 7]) for n in range(10)] + [Example.of([6], [8] * 99)]
    assert draft_vocabulary(examples, 12, 2).tolist() == [7, 9]
    training, held_out = ({example.prompt[0] for example in part} for part in split(examples))
    assert training and held_out and not training & held_out
    with pytest.raises(GorgonError, match="two different prompts"):
        split(examples[:1])


def test_int8_rows_round_trip():
    weight = torch.randn(4, 32) * torch.tensor([[0.0], [1e-3], [1], [50]])
    tensors = stored({"w": weight}, int8=True)
    assert ((tensors["w"] * tensors["w_scale"][:, None] - weight).abs() <= tensors["w_scale"][:, None] * 0.51).all()


def invoke(*arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    "flag", ["--kind=x", "--minutes=0", "--minutes=nan", "--write-minutes=10", "--depth=9", "--draft-vocab=33"]
)
def test_bad_flags_are_named(tmp_path, flag):
    with pytest.raises(GorgonError, match=flag.split("=")[0]):
        invoke("model", "-o", tmp_path, flag)


@pytest.mark.parametrize("kind", ["chained", "eagle3"])
def test_end_to_end_through_the_engine(model, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("GORGON_HOME", str(tmp_path / "home"))
    result = invoke(model, "-o", tmp_path / "heads", "--kind", kind, "--minutes", 0.03, "--device", "cpu")
    assert "tokens/step" in result.stdout, result.stderr
    assert list((tmp_path / "home").glob(f"heads/*/{kind}/config.json"))


def test_the_shipped_heads_fit_their_budget():
    folder = Path(run.__file__).parents[1] / "heads"
    assert sum(path.stat().st_size for path in folder.glob("*/*")) <= 24_000_000
    for path in folder.glob("*/config.json"):
        about = json.loads(path.read_text())["gorgon"]
        assert path.parent.name == f"{about['base_model'].split('/')[1].lower()}-{about['kind']}"


if __name__ == "__main__":  # The run that test_a_killed_run_resumes kills.
    run.open_teacher, stages.SAVE_SECONDS = torch_teacher, 0.1
    run.train_heads(Options(sys.argv[1], Path(sys.argv[2]), write_minutes=0.001, device="cpu", draft_vocab=256))
