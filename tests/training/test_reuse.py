"""Runs that meet other heads and other models: `--init`, `--writer`, and the choice of what to install."""

import hashlib
import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from gorgon.checkpoints.drafters import DrafterShape
from gorgon.errors import GorgonError
from gorgon.packaging.jit.choice import DrafterChoice
from gorgon.packaging.jit.heads import find_drafter
from gorgon.training import run, stages
from gorgon.training.base import Base
from gorgon.training.batches import Batcher, group
from gorgon.training.corpus import Corpus, Example, split
from gorgon.training.distill import Distiller
from gorgon.training.export import export
from gorgon.training.hardware import choose_hardware
from gorgon.training.heads import HEADS
from gorgon.training.optimizer import Optimizer
from gorgon.training.options import KINDS
from gorgon.training.saved import SavedHeads
from gorgon.training.workspace import Workspace
from tests.training.support import DEPTH, HIDDEN, TAPS, VOCAB, torch_teacher

TOKEN_MAP = torch.arange(VOCAB)
WIDER = 96


@pytest.fixture(scope="module")
def text(teacher):
    prompts = torch.randint(2, VOCAB, (160, 4), generator=torch.Generator().manual_seed(0)).tolist()
    answers = teacher.generate(prompts, [0.8] * len(prompts), 17, seed=0)
    return [Example.of(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True) if len(answer) > 1]


@pytest.fixture(scope="module")
def saved(base, model, teacher, text, tmp_path_factory):
    """Takes a kind and a number of steps. Returns a folder of heads, whose quality does not depend on the clock."""
    batches = list(map(Batcher(teacher, TAPS, DEPTH, "cpu", torch.float32, 0), group(split(text)[0], 256)))
    root = tmp_path_factory.mktemp("saved")

    def train(kind, steps, int8=False):
        folder = root / f"{kind}-{steps}"
        if not folder.exists():
            torch.manual_seed(0)
            heads = HEADS[kind](base.shape(kind, DEPTH, 96))
            heads.initialise(batches[0])
            distiller = Distiller(heads, *base.matrices("cpu", torch.float32), TOKEN_MAP, 1.0)
            optimizer = Optimizer(heads.parameters(), torch.float32, band_rows=32)
            for step in range(steps):
                distiller.backward(batches[step % len(batches)])
                optimizer.step(0.02 * (1 - step / steps))
            about = {"kind": kind, "base_model": str(model), "base_fingerprint": base.fingerprint}
            about["tokenizer_fingerprint"] = base.checkpoint.tokenizer_fingerprint()
            about["training"] = {"accuracy": {"top1": [steps]}}
            export(heads, TOKEN_MAP, about, folder, int8=False)
            export(heads, TOKEN_MAP, about, folder.with_suffix(".int8"), int8=True)
        return folder.with_suffix(".int8") if int8 else folder

    return train


@pytest.fixture
def one_step(options, base, text, tmp_path):
    """Options for a run that takes one step at a learning rate of zero, on text that is written already."""
    Corpus(tmp_path / "corpus" / base.fingerprint).add(text)
    return replace(options, corpus=tmp_path / "corpus", write_minutes=0, minutes=1e-9, draft_vocab=None)


@pytest.fixture(autouse=True)
def no_learning(monkeypatch):
    monkeypatch.setattr(run, "choose_hardware", lambda given: replace(choose_hardware(given), fine_tuning_rate=0.0))


def weights(folder):
    [path] = folder.glob("*.safetensors")
    return path.read_bytes()


def chosen(base):
    return find_drafter(base.checkpoint, "auto", None)[0].folder


@pytest.mark.parametrize(("kind", "int8"), [*((kind, False) for kind in KINDS), ("eagle3", True)])
def test_a_run_starts_from_the_given_heads(base, one_step, saved, kind, int8):
    first = saved(kind, 60, int8)
    run.train_heads(replace(one_step, init=str(first)))
    before, after = (SavedHeads.open(folder, base, DEPTH) for folder in (first, one_step.output))
    assert (after.kind, after.shape) == (kind, before.shape)
    torch.testing.assert_close(after.tensors(), before.tensors(), atol=1e-4, rtol=1e-3)
    assert str(first) not in after.checkpoint.config["gorgon"]["command"]


def test_heads_that_do_not_fit_the_flags_or_the_model_are_refused(one_step, saved, model, tmp_path):
    start = replace(one_step, init=str(saved("chained", 60)))
    for flag, value in {"kind": "eagle3", "draft_vocab": 64, "intermediate_size": 64}.items():
        with pytest.raises(GorgonError, match=f"--{flag.replace('_', '-')} is {value}, but"):
            run.train_heads(replace(start, **{flag: value}))
    with pytest.raises(GorgonError, match="holds no heads"):
        run.train_heads(replace(start, init=str(model)))
    with pytest.raises(GorgonError, match="--init auto finds no"):
        run.train_heads(replace(start, init="auto"))
    copy = shutil.copytree(start.init, tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps({**config, "intermediate_size": 32}))
    with pytest.raises(GorgonError, match="do not fit its config"):
        run.train_heads(replace(start, init=str(copy)))
    config["gorgon"]["tokenizer_fingerprint"] = "other"
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(GorgonError, match="tokenizers differ"):
        run.train_heads(replace(start, init=str(copy)))
    assert not start.output.exists()


@pytest.fixture(scope="module")
def wide(model, tmp_path_factory):
    """The same function as the tiny model, computed in a rotated residual stream of another width."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("wide") / "wide")
    rotation = torch.linalg.qr(torch.randn(WIDER, HIDDEN, generator=torch.Generator().manual_seed(0)))[0]
    gain = (WIDER / HIDDEN) ** 0.5  # which keeps each state's RMS
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if tensor.ndim == 1:
            tensors[name] = torch.ones(WIDER)
        elif "o_proj" in name or "down_proj" in name:
            tensors[name] = rotation @ tensor * gain
        else:
            tensors[name] = tensor @ rotation.T * (gain if "embed" in name else 1 / gain)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "hidden_size": WIDER}))
    return Base(str(folder))


@pytest.mark.parametrize("kind", ["chained", "eagle3"])
def test_a_siblings_heads_are_carried_over(one_step, saved, wide, text, tmp_path, monkeypatch, kind):
    shutil.copytree(saved(kind, 60), tmp_path / "shipped" / "heads")
    monkeypatch.setattr("gorgon.packaging.jit.heads._SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(run, "TRANSFER_SHARE", 1e15)  # all the text, however slow the machine is
    Corpus(one_step.corpus / wide.fingerprint).add(text)
    own = run.train_heads(replace(one_step, init="auto", install=False)).accuracy
    carried = run.train_heads(replace(one_step, model=str(wide.checkpoint.folder), init="auto"))
    assert min(own.top4) > 0.25
    assert carried.accuracy.top4 == pytest.approx(own.top4, abs=0.07)
    assert chosen(wide) == carried.installed


def test_medusa_heads_cannot_be_carried_over(one_step, saved, wide):
    with pytest.raises(GorgonError, match="only chained and eagle3"):
        run.train_heads(replace(one_step, model=str(wide.checkpoint.folder), init=str(saved("medusa", 60))))


@pytest.mark.parametrize("place", ["home", "shipped", "output"])
def test_better_heads_stay(base, one_step, saved, tmp_path, monkeypatch, place):
    root = tmp_path / "shipped" if place == "shipped" else tmp_path / "home" / "heads" / base.fingerprint
    better = shutil.copytree(saved("chained", 60), root / "chained")
    monkeypatch.setattr("gorgon.packaging.jit.heads._SHIPPED", tmp_path / "shipped")
    report = run.train_heads(replace(one_step, kind="eagle3", output=better if place == "output" else one_step.output))
    assert report.comparison.old > report.comparison.new
    assert f"for the heads in {better}" in str(report) and "Not installed" in str(report)
    assert chosen(base) == better and weights(better) == weights(saved("chained", 60))
    assert SavedHeads.open(report.folder, base, DEPTH).kind == "eagle3"


@pytest.mark.parametrize("output_is_installed", [False, True])
def test_worse_heads_of_every_kind_give_way_and_are_kept(base, one_step, saved, tmp_path, output_is_installed):
    root = tmp_path / "home" / "heads" / base.fingerprint
    worse = [shutil.copytree(saved(kind, 0), root / kind) for kind in ("eagle3", "chained")]
    earlier = set(map(weights, worse))
    output = root / "chained" if output_is_installed else one_step.output
    report = run.train_heads(replace(one_step, init=str(saved("chained", 60)), output=output))
    assert chosen(base) == report.installed == root / "chained"
    assert weights(report.installed) == weights(output) not in earlier
    assert set(map(weights, report.kept)) == earlier
    assert all(str(folder) in str(report) for folder in report.kept)


def test_heads_that_cannot_be_compared_stay(base, one_step, saved, tmp_path):
    foreign = shutil.copytree(saved("medusa", 0), tmp_path / "home" / "heads" / base.fingerprint / "medusa")
    config = json.loads((foreign / "config.json").read_text())
    del config["gorgon"]["token_map"]
    (foreign / "config.json").write_text(json.dumps(config))
    report = run.train_heads(one_step)
    assert "cannot be compared" in str(report) and chosen(base) == foreign
    assert SavedHeads.open(one_step.output, base, DEPTH).kind == "chained"


@pytest.mark.parametrize(
    ("ratio", "refusal"), [(1.2, None), (0.8, "only 0.80x the speed of org/sibling"), (None, "not timed")]
)
def test_a_drafter_of_the_catalogue_gives_way_only_to_faster_heads(base, one_step, monkeypatch, ratio, refusal):
    listed = DrafterChoice(base.checkpoint, DrafterShape("model"), "org/sibling", from_catalogue=True)
    monkeypatch.setattr("gorgon.packaging.jit.heads.catalogue_drafter", lambda *_: listed)
    monkeypatch.setattr(run.TrainingRun, "_speed_over_default", lambda *_: ratio)
    report = run.train_heads(one_step)
    assert (find_drafter(base.checkpoint, "auto", None)[1].kind == "model") == bool(refusal)
    assert (refusal or "Copied to") in str(report)


def test_heads_in_the_output_folder_are_kept(one_step, saved):
    shutil.copytree(saved("medusa", 60), one_step.output)
    [kept] = run.train_heads(replace(one_step, install=False)).kept
    assert weights(kept) == weights(saved("medusa", 60)) != weights(one_step.output)


def test_tokens_per_step_count_the_hits_before_the_first_miss(base, teacher, text, saved):
    heads = SavedHeads.open(saved("chained", 60), base, DEPTH).load()
    embedding, output = base.matrices("cpu", torch.float32)
    batch = Batcher(teacher, (), DEPTH, "cpu", torch.float32, 0)(text[:30])
    best = (batch.hidden @ output.T).argmax(-1)
    guesses = [(state @ output.T).argmax(-1) for state in heads(batch, embedding)]
    expected = 1.0
    for depth in range(DEPTH):
        rows = [(b, row) for b, example in enumerate(text[:30]) for row in range(len(example.answer) - 1 - depth)]
        right = [all(guesses[d][b, row] == best[b, row + d + 1] for d in range(depth + 1)) for b, row in rows]
        expected += sum(right) / len(right)
    accuracy = Distiller(heads, embedding, output, TOKEN_MAP, 1.0).evaluate([batch])
    assert 1.1 < accuracy.tokens_per_step == pytest.approx(expected, abs=1e-3)


def test_a_sibling_writes_and_the_model_writes_the_held_out_text(options, model, base, tmp_path, monkeypatch):
    sibling = shutil.copytree(model, tmp_path / "sibling")
    torch.manual_seed(5)
    transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(model)).save_pretrained(sibling)
    written, scored, measured = {model: set(), sibling: set()}, {model: set(), sibling: set()}, []

    def spy(author, *_):
        teacher, folder = torch_teacher(author), author.checkpoint.folder
        generate, features = teacher.generate, teacher.features

        def noting_generate(*arguments):
            answers = generate(*arguments)
            written[folder].update(tuple(answer[:8]) for answer in answers)
            return answers

        def noting_features(tokens, lengths, layers):
            scored[folder].update(lengths)
            return features(tokens, lengths, layers)

        teacher.generate, teacher.features = noting_generate, noting_features
        return teacher

    monkeypatch.setattr(run, "open_teacher", spy)
    monkeypatch.setattr(run, "measure", lambda model, heads, kind, held_out, *_: measured.extend(held_out))
    report = run.train_heads(replace(options, writer=str(sibling), corpus=tmp_path / "corpus", measure=True))
    corpus = Corpus(tmp_path / "corpus" / Base(str(sibling)).fingerprint).read()
    assert corpus and {tuple(example.answer[:8]) for example in corpus} <= written[sibling]
    assert measured and {tuple(example.answer[:8]) for example in measured} <= written[model] - written[sibling]
    assert report.training["held_out_tokens"] == sum(len(example.answer) for example in measured)
    assert scored[model] and not scored[sibling]
    assert not (tmp_path / "corpus" / base.fingerprint).exists()

    tokenizer = json.loads((sibling / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["ab"] = 270
    (sibling / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(GorgonError, match=r"--writer .* different tokenizers"):
        run.train_heads(replace(options, writer=str(sibling)))


def test_stored_batches_need_no_teacher(teacher, text, tmp_path):
    first = Batcher(teacher, TAPS, DEPTH, "cpu", torch.float32, 0, tmp_path / "features")(text[:5])
    batcher = Batcher(None, TAPS, DEPTH, "cpu", torch.float32, 0, tmp_path / "features")
    again = batcher([Example(example.tokens.copy(), example.prompt_length) for example in text[:5]])
    assert torch.equal(again.hidden, first.hidden) and torch.equal(again.taps(), first.taps())
    with pytest.raises(AttributeError, match="features"):
        batcher(text[1:6])


def test_a_run_of_the_first_release_resumes(options, base, text, monkeypatch, caplog):
    """The workspace is laid out as that release did it."""
    caplog.set_level("INFO", "gorgon")
    monkeypatch.setattr(run, "default_writer", lambda *_: "a sibling that the run did not begin with")
    workspace = Workspace(options.output / ".training")
    Corpus(workspace.folder / "corpus").add(text)
    settings = {"model": base.fingerprint, "--kind": "chained", "--data": hashlib.sha256(b"None").hexdigest()}
    settings |= {"--corpus": "None", "--depth": 3, "--intermediate-size": 64, "--draft-vocab": 256, "--context": 192}
    workspace.save("settings", settings)
    workspace.save("writing", {"seconds": 0.5, "steps": 1, "prompts": 160, "tokens": 2000})
    heads = HEADS["chained"](base.shape("chained", 3, None))
    optimizer = stages.Optimizer(heads.parameters(), torch.float32)
    state = {"heads": heads.state_dict(), "optimizer": optimizer.state_dict(), "token_map": torch.arange(256)}
    workspace.save("training", {**state, "tally": {"seconds": 0.5, "steps": 7, "prompts": 0, "tokens": 99}})
    report = run.train_heads(options)
    assert "resuming at step 7" in caplog.messages and report.training["steps"] > 7
    assert report.training["examples"] == len(text) - int(0.03 * len(text))
