"""Random inputs that both the operator suite and the CPU's own tests use."""

import numpy as np

from gorgon.formats.weights import PANEL
from gorgon.formats.weights.base import interleave, pad
from gorgon.tir_kernels.ops.activations import is_gated
from gorgon.tir_kernels.ops.experts import TopKGating
from gorgon.tir_kernels.ops.rwkv_rules import Wkv6, Wkv7
from tests.support.numerics import normal

GATES = [
    TopKGating(1, 1, renormalize=True),
    TopKGating(5, 5, renormalize=False),
    TopKGating(17, 1, renormalize=False, spare_columns=1),
    TopKGating(32, 8, renormalize=True),
    TopKGating(60, 4, renormalize=False),
    TopKGating(300, 37, renormalize=True),
]
OTHER_GATES = [
    TopKGating(19, 3, renormalize=True, scale=0.5, has_expert_scales=True),
    TopKGating(5, 2, renormalize=False, scale=2.5, sigmoid=True),
    TopKGating(33, 4, renormalize=True, sigmoid=True, has_selection_bias=True, epsilon=1e-2),
    TopKGating(6, 4, renormalize=True, sigmoid=True, groups=3, top_groups=2),
    TopKGating(105, 7, renormalize=True, scale=2.5, sigmoid=True, has_selection_bias=True, groups=35, top_groups=4),
]


def gate_weights(rng, op):
    return {name: normal(rng, op.experts) * 0.3 for name in op.inputs if name != "logits"}


def odd_router_logits(rng, op):
    """Returns rows of ties, infinities and NaN. In the last, only the last expert has a number."""
    values = np.float32([np.nan, -np.nan, -np.inf, np.inf, 0, 1])
    logits = np.vstack([values[:, None].repeat(op.experts, axis=1), rng.choice(values, (20, op.experts))])
    logits[-1] = np.nan
    logits[-1, -1] = -5
    return np.pad(logits, [(0, 0), (0, op.spare_columns)], constant_values=np.inf)  # those would win if they counted


def expert_inputs(rng, op, rows):
    """Most rows take expert 2, which thus has more than a tile of them. None takes expert 1, if that can be."""
    deviation = 1.5 / op.hidden**0.5
    gates, ups = normal(rng, 2, op.experts, op.width, op.hidden) * deviation
    downs = normal(rng, op.experts, op.hidden, op.width) * deviation
    join = interleave if is_gated(op.activation) else lambda gate, up: up
    costs = normal(rng, rows, op.experts)
    costs[: rows - rows // 15, 2] = -9
    costs[:, 1] = 9
    inputs = {
        "x": normal(rng, rows, op.hidden),
        "chosen": costs.argsort(axis=1)[:, : op.top_k].astype(np.int32),
        "weights": rng.random((rows, op.top_k), np.float32),
        "gate_up": np.stack([op.format.encode(join(gate, up)) for gate, up in zip(gates, ups, strict=True)]),
        "down": np.stack([op.down_format.encode(down) for down in downs]),
        "shared": normal(rng, rows, op.hidden),
        "logits": normal(rng, rows, op.experts + 1),
        "gate_up_bias": np.stack([pad(join(*pair), PANEL) for pair in normal(rng, op.experts, 2, op.width)]),
        "down_bias": np.stack([pad(bias, PANEL) for bias in normal(rng, op.experts, op.hidden)]),
    }
    return {name: inputs[name] for name in op.inputs}


def rule_weights(rng, rule):
    """A is negative, so that the state decays, and small, so that it lasts for many tokens."""
    weights = {name: normal(rng, size) for name, size in rule.weights.items()}
    if "A" in weights:
        weights["A"] = -np.exp(weights["A"] - 2)
    return weights


def rule_inputs(rng, op, rows):
    """Returns the wider tensors that a `StateUpdate` takes its inputs from."""
    inputs = {name: normal(rng, rows, part.tensor_width) for name, part in op.input_slices.items()}
    if isinstance(op.rule, Wkv6):  # so that the state lasts for many tokens
        inputs["decay"] -= 2
    if isinstance(op.rule, Wkv7):  # and so that it does not grow
        inputs["decay"] = -np.exp(inputs["decay"] - 2)
        inputs["a"] /= op.rule.d_state
    return inputs


FILTERS = [  # the temperature, top-k, top-p and min-p
    (1, 0, 1, 0),
    (0.7, 10, 1, 0),
    (1.3, 0, 0.8, 0),
    (1, 0, 1, 0.1),
    (2, 30, 0.9, 0.3),
    (1, 1, 1, 0),
    (2, 80, 1, 0),
    (1, 500, 1, 0),
    (1, 0, 1e-9, 0),
    (1, 0, 1, 1),
]


def set_filters(step, temperature, top_k=0, top_p=1, min_p=0):
    step.temperature[:] = temperature
    step.top_k[:] = top_k
    step.top_p[:] = top_p
    step.min_p[:] = min_p
