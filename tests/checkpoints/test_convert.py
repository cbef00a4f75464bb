"""Each way of making a weight gives the bytes that packing the same numpy expression gives."""

import tracemalloc
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.convert import convert
from gorgon.compiler.layers.weights import Rows, Store
from gorgon.errors import GorgonError
from gorgon.formats.recipes import EXPERT, Recipe
from gorgon.formats.weights import PANEL, WEIGHT_FORMATS
from gorgon.formats.weights.base import interleave, pad

STORE = Store("target", "q8")
ROWS, INPUTS = 150, 2100  # several chunks, the last one short


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def saved(folder, tensors, dtype=torch.float32):
    (folder / "config.json").write_text("{}")
    save_file({name: torch.tensor(values).to(dtype) for name, values in tensors.items()}, folder / "model.safetensors")
    return {"target": Checkpoint("tiny", folder)}


def converted(folder, tensors, *recipes):
    recipes = [Recipe.from_fields(asdict(recipe)) for recipe in recipes]
    convert(recipes, saved(folder, tensors), folder / "out.bin")
    made = load_file(folder / "out.bin")
    return [made[recipe.name] for recipe in recipes]


def stack(store, experts, rows, inputs):
    packed = replace(store.source((experts, 2 * rows, inputs), "packed"), stacked=True, runs=((rows, 2 * rows),))
    source = replace(store.part(f"{EXPERT}.w", rows, inputs), otherwise=packed)
    return replace(store.join("experts", [source], inputs), experts=experts)


def test_matrices(tmp_path):
    w, runs = normal(ROWS, INPUTS), ((100, 150), (3, 70))
    picked = np.concatenate([w[100:], w[3:70]])
    cases = [
        (STORE.transposed().matrix({"t": ROWS}, INPUTS), w),
        (STORE.transposed().matrix({"t": Rows(ROWS, runs)}, INPUTS), picked),
        (STORE.matrix({"w": Rows(ROWS, runs), "v": 5}, INPUTS), np.concatenate([picked, w[:5]])),
        (STORE.matrix({"w": ROWS}, INPUTS, gated=True), interleave(w[:75], w[75:])),
        (STORE.scaled(0.25).unquantized().matrix({"v": 5}, INPUTS), w[:5] / 4),
        (STORE.also("a.", "b.c.").within("a.").matrix({"w": 7}, INPUTS), w[:7]),
    ]
    tensors = {"w": w, "t": w.T.copy(), "v": w[:5], "b.c.w": w[:7]}
    for made, (recipe, wanted) in zip(converted(tmp_path, tensors, *(r for r, _ in cases)), cases, strict=True):
        np.testing.assert_array_equal(made, WEIGHT_FORMATS[recipe.format].encode(wanted), recipe.name)
    assert [recipe.format for recipe, _ in cases].count("f16") == 1


def test_vectors(tmp_path):
    v, conv, a = normal(42), normal(7, 1, 4), normal(7, 3)
    cases = [
        (STORE.scaled(2, 1).vector({"v": Rows(42, ((30, 40), (0, 2)))}), np.r_[v[30:40], v[:2]] * 2 + 1),
        (STORE.vector({"v": 42}, gated=True), interleave(v[:21], v[21:])),
        (STORE.flat("conv", (7, 1, 4), last_first=True), conv[:, 0].T.ravel()),
        (STORE.flat("a", (7, 3), negative_exp=True), -np.exp(a).ravel()),
    ]
    tensors = {"v": v, "conv": conv, "a": a}
    for made, (recipe, wanted) in zip(converted(tmp_path, tensors, *(r for r, _ in cases)), cases, strict=True):
        np.testing.assert_array_equal(made, pad(wanted, PANEL), recipe.name)


@pytest.mark.parametrize("packed", [False, True])
def test_experts_packed_or_one_by_one(tmp_path, packed):
    w = normal(3, 2 * ROWS, INPUTS)
    tensors = {"packed": w} if packed else {f"{expert}.w": w[expert, ROWS:] for expert in range(3)}
    (made,) = converted(tmp_path, tensors, stack(STORE, 3, ROWS, INPUTS))
    np.testing.assert_array_equal(made, [WEIGHT_FORMATS["q8"].encode(expert[ROWS:]) for expert in w])


def test_a_missing_expert_is_named_before_anything_is_written(tmp_path):
    with pytest.raises(GorgonError, match=r"no tensor '2\.w'"):
        converted(tmp_path, {"0.w": normal(4, 8), "1.w": normal(4, 8)}, stack(STORE, 3, 4, 8))
    assert not (tmp_path / "out.bin").exists()


@pytest.mark.parametrize(("kind", "tensors_held"), [("plain", 0), ("transposed", 2), ("stacked", 1)])
def test_memory_is_bounded_by_the_largest_tensor(tmp_path, kind, tensors_held, monkeypatch):
    threads = 2
    monkeypatch.setattr("gorgon.checkpoints.convert.available_cores", lambda: threads)
    size, slack = 2048 * 4096 * 2, threads * 4 << 20
    names = ["a.", "b."]
    shape, declare = {
        "plain": ((2048, 4096), lambda store: store.matrix({"packed": 2048}, 4096)),
        "transposed": ((4096, 2048), lambda store: store.transposed().matrix({"packed": 2048}, 4096)),
        "stacked": ((4, 512, 4096), lambda store: stack(store, 4, 256, 4096)),
    }[kind]
    checkpoints = saved(tmp_path, {f"{name}packed": np.ones(shape, np.float32) for name in names}, torch.bfloat16)
    tracemalloc.start()
    try:
        convert([declare(STORE.within(name)) for name in names], checkpoints, tmp_path / "out.bin")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < tensors_held * size + slack
