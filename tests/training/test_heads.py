"""The maths of training, on a tiny random Llama: the teacher, the heads and the loss."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import silu

from gorgon.training import stages
from gorgon.training.base import Base
from gorgon.training.batches import Batcher, group
from gorgon.training.corpus import Example
from gorgon.training.distill import DEPTH_DISCOUNT, TEACHER_TEMPERATURE, Distiller
from gorgon.training.export import stored
from gorgon.training.heads import HEADS
from tests.training.support import DEPTH, HIDDEN, TAPS, VOCAB, torch_teacher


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


@pytest.mark.parametrize("name", ["lm_head.weight", "backbone.embedding.weight"])
def test_the_embedding_is_found_under_each_name_that_the_engine_reads(model, tmp_path, name):
    folder, table = shutil.copytree(model, tmp_path / "copy"), torch.randn(VOCAB, HIDDEN)
    save_file({name: table}, folder / "model.safetensors")
    assert all(torch.equal(matrix, table) for matrix in Base(str(folder)).matrices("cpu", torch.float32))


def test_int8_rows_round_trip():
    weight = torch.randn(4, 32) * torch.tensor([[0.0], [1e-3], [1], [50]])
    tensors = stored({"w": weight}, int8=True)
    assert ((tensors["w"] * tensors["w_scale"][:, None] - weight).abs() <= tensors["w_scale"][:, None] * 0.51).all()
