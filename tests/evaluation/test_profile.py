import time

import pytest

from gorgon.evaluation.kernels import profile_kernels, render_profile


def test_the_profile_accounts_for_every_matrix_once(plain, tiny_model):
    began = time.perf_counter()
    profile = profile_kernels(plain, plain, depth=70)
    elapsed = time.perf_counter() - began
    prefill, step, _ = profile.values()
    layers = sum(weight.numel() for weight in tiny_model.model.layers.parameters() if weight.ndim == 2)
    output = tiny_model.lm_head.weight.numel()

    def total(figures, key, prefix=""):
        return sum(kernel.get(key, 0) for name, kernel in figures.items() if name.startswith(prefix))

    assert total(prefill, "multiply_adds") == 70 * layers + output
    assert total(step, "weight_bytes") == pytest.approx(4 * (layers + output))
    assert total(step, "calls", "attention") == tiny_model.config.num_hidden_layers
    assert 0 < total(prefill, "seconds") + 47 * total(step, "seconds") < elapsed
    assert next(iter(step)) in render_profile(profile)


def test_kernels_are_not_timed_unless_asked(plain):
    plain.internals.library.time_kernels(True)
    plain.internals.library.time_kernels(False)
    plain.generate([1, 2, 3], max_tokens=2)
    assert plain.internals.library.time_kernels(False) == []
