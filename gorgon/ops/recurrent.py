"""The operators. Their arguments are named as in FlashInfer, causal-conv1d and flash-linear-attention."""

import math
from numbers import Real

import numpy as np

from gorgon.errors import GorgonError
from gorgon.ops.states import States
from gorgon.ops.tensors import Tensor, check_rank, floats, output_of
from gorgon.tir_kernels.ops.rules import CausalConvolution, DeltaRule, SelectiveUpdate


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
    pad_slot_id: int = -1,
    *,
    out: Tensor | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    parents: Tensor | None = None,
    threads: int | None = None,
) -> Tensor:
    """Mamba's step: S = S exp(A d) + d outer(x, B) for d = dt + dt_bias. Returns (S C + D x) silu(z), shaped as x."""
    state = floats("state", state)
    given = floats("x", x)
    check_rank("state", state, "slots, heads, dim, dstate", "slots, dim, dstate")
    *channels, d_state = state.shape[1:]
    has_heads = len(channels) == 2
    named = "heads, dim" if has_heads else "dim"
    heads, width = channels if has_heads else (1, *channels)
    check_rank("x", given, f"batch, {named}", f"batch, tokens, {named}")
    rows = given.shape[: -len(channels)]
    floats("x", given, (*rows, *channels))

    def by_column(name: str, tensor: Tensor, before: tuple[int, ...] = (), after: tuple[int, ...] = ()) -> np.ndarray:
        """Returns the tensor as [*before, heads, width, *after], though it may be given with one value a head."""
        full = (*before, *channels, *after)
        shapes = [full, (*before, heads)] if has_heads else [full]
        array = floats(name, tensor, *shapes)
        if array.shape != full:
            return np.broadcast_to(array.reshape(*array.shape, 1, *[1] * len(after)), full)
        return array if has_heads else np.expand_dims(array, len(before))

    values = {"dt": by_column("dt", dt, rows), "A": by_column("A", A, after=(d_state,))}
    values |= {name: by_column(name, each) for name, each in (("D", D), ("dt_bias", dt_bias)) if each is not None}
    tied = _repeats(values["A"], -2) and all(_repeats(array, -1) for array in values.values())
    if tied:
        values = {name: array[..., 0, 0] if name == "A" else array[..., 0] for name, array in values.items()}
    else:
        values["A"] = np.moveaxis(values["A"], -1, 0)

    b = floats("B", B)
    groups = b.shape[-2] if b.ndim == len(rows) + 2 else 1
    _check_groups("B", groups, heads)
    values |= {
        "x": given,
        "B": floats("B", b, (*rows, groups, d_state), (*rows, d_state)),
        "C": floats("C", C, b.shape),
    }
    if z is not None:
        values["z"] = floats("z", z, given.shape)
    present = {"biased": dt_bias is not None, "skip": D is not None, "gated": z is not None}
    rule = SelectiveUpdate(heads, width, d_state, groups, tied, bool(dt_softplus), **present)  # type: ignore[arg-type]
    out, result = output_of(out, x, given)
    trail = (intermediate_states_buffer, intermediate_state_indices)
    states = States(
        "state", "state_batch_indices", state, state_batch_indices, pad_slot_id, disable_state_update, *trail, parents
    )
    y = states.update(rule, np.asarray if has_heads else _one_head, rows[0], math.prod(rows[1:]), values, threads)
    result[...] = y.reshape(result.shape)
    return out


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    conv_state_indices: Tensor | None = None,
    pad_slot_id: int = -1,
    out: Tensor | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    parents: Tensor | None = None,
    threads: int | None = None,
) -> Tensor:
    """Convolves each channel over the inputs in `conv_state`, oldest first, and then x. The result is shaped as x."""
    state = floats("conv_state", conv_state)
    given = floats("x", x)
    weight = floats("weight", weight)
    check_rank("conv_state", state, "slots, dim, length")
    check_rank("x", given, "batch, dim", "batch, dim, tokens")
    check_rank("weight", weight, "dim, width")
    _, channels, d_state = state.shape
    taps = weight.shape[1]
    batch = len(given)
    tokens = math.prod(given.shape[2:])
    floats("x", given, (batch, channels, *given.shape[2:]))
    if d_state < taps - 1:
        raise GorgonError(f"conv_state holds {d_state} inputs per channel; for this weight, give {taps - 1} or more")
    if activation not in (None, "silu", "swish"):
        raise GorgonError(f"activation is {activation!r}; give None, 'silu' or 'swish'")
    values = {
        "x": given.reshape(batch, channels, tokens).swapaxes(1, 2),
        "weight": floats("weight", weight, (channels, taps)).T,
    }
    if bias is not None:
        values["bias"] = floats("bias", bias, (channels,))
    rule = CausalConvolution(1, channels, d_state, taps, bias is not None, activation is not None)
    out, result = output_of(out, x, given)
    trail = (intermediate_states_buffer, intermediate_state_indices)
    states = States(
        "conv_state",
        "conv_state_indices",
        state,
        conv_state_indices,
        pad_slot_id,
        disable_state_update,
        *trail,
        parents,
    )
    result[...] = states.update(rule, _one_head, batch, tokens, values, threads).swapaxes(1, 2).reshape(result.shape)
    return out


def gated_delta_rule_update(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    use_qk_l2norm: bool = False,
    state_batch_indices: Tensor | None = None,
    pad_slot_id: int = -1,
    *,
    out: Tensor | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    parents: Tensor | None = None,
    threads: int | None = None,
) -> Tensor:
    """Applies the gated delta rule: S = S exp(g), then S += beta outer(k, v - k S). Returns scale q S, shaped as v."""
    state = floats("state", state)
    given = floats("v", v)
    query = floats("q", q)
    check_rank("state", state, "slots, heads, key_dim, value_dim")
    check_rank("v", given, "batch, heads, value_dim", "batch, tokens, heads, value_dim")
    check_rank("q", query, "batch, key_heads, key_dim", "batch, tokens, key_heads, key_dim")
    _, heads, d_state, width = state.shape
    rows = given.shape[:-2]
    key_heads = query.shape[-2]
    _check_groups("q", key_heads, heads)
    if scale is not None and not (isinstance(scale, Real) and abs(scale) < 1e38):
        raise GorgonError(f"scale is {scale!r}; give a finite number, or None for 1 / sqrt(key_dim)")
    values = {
        "query": floats("q", query, (*rows, key_heads, d_state)),
        "key": floats("k", k, query.shape),
        "value": floats("v", given, (*rows, heads, width)),
        "decay": floats("g", g, (*rows, heads)),
        "beta": floats("beta", beta, (*rows, heads)),
    }
    scale = d_state**-0.5 if scale is None else float(scale)
    rule = DeltaRule(heads, width, d_state, key_heads, scale, bool(use_qk_l2norm), raw_gates=False)
    out, result = output_of(out, v, given)
    trail = (intermediate_states_buffer, intermediate_state_indices)
    states = States(
        "state", "state_batch_indices", state, state_batch_indices, pad_slot_id, disable_state_update, *trail, parents
    )
    y = states.update(rule, np.matrix_transpose, rows[0], math.prod(rows[1:]), values, threads)
    result[...] = y.reshape(result.shape)
    return out


def _repeats(array: np.ndarray, axis: int) -> bool:
    """Returns whether the axis is an expanded view of one value."""
    return array.shape[axis] == 1 or array.strides[axis] == 0


def _one_head(states: np.ndarray) -> np.ndarray:
    return states[..., None, :, :]


def _check_groups(name: str, groups: int, heads: int) -> None:
    if groups < 1 or heads % groups:
        raise GorgonError(f"{name} has {groups} groups for the {heads} heads of state; give a number that divides them")
