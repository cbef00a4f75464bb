"""RWKV's operators against numpy. `test_recurrent.py` covers the options that all operators share."""

import numpy as np
import pytest

from gorgon import GorgonError
from gorgon.ops import rwkv6_update, rwkv7_update
from tests.support import recurrences
from tests.support.numerics import assert_close, assert_same_bits, normal

HEADS, KEY_DIM, VALUE_DIM = 3, 21, 32
PARENTS = np.array([-1, 0, 0, 2, 1, 3])
SLOTS = np.array([3, 0])
OPERATORS = pytest.mark.parametrize(
    ("update", "step", "names"),
    [(rwkv6_update, recurrences.rwkv6, "rkvwu"), (rwkv7_update, recurrences.rwkv7, "rwkvab")],
    ids=["rwkv6", "rwkv7"],
)


def arguments(names):
    """Returns a state, and the arguments after it."""
    rng = np.random.default_rng(0)
    rows = (len(SLOTS), len(PARENTS), HEADS)
    given = {name: normal(rng, *rows, KEY_DIM) / 3 for name in "rkab"}
    given |= {"w": -np.exp(normal(rng, *rows, KEY_DIM)), "v": normal(rng, *rows, VALUE_DIM)}
    given["u"] = normal(rng, HEADS, KEY_DIM)
    return normal(rng, 4, HEADS, KEY_DIM, VALUE_DIM), {name: given[name] for name in names}


def some_tokens(given, index):
    return [value if name == "u" else value[index] for name, value in given.items()]


@OPERATORS
def test_a_tree_and_then_its_path_token_by_token(update, step, names):
    state, given = arguments(names)
    stepped = state.copy()
    y = update(state, *given.values(), SLOTS, parents=PARENTS)
    for sequence, slot in enumerate(SLOTS):

        def reference(old, token, sequence=sequence):
            return step(old, *some_tokens(given, (sequence, token)))

        outputs, states = recurrences.over_tree(reference, stepped[slot], PARENTS)
        assert_close(y[sequence], outputs, 1e-4)
        assert_close(state[slot], states[-1], 1e-4)
    for token in (0, 2, 3, 5):
        assert_same_bits(update(stepped, *some_tokens(given, (slice(None), token)), SLOTS), y[:, token])
    assert_same_bits(stepped, state)


@OPERATORS
def test_each_argument_of_a_wrong_shape_is_named(update, step, names):
    state, given = arguments(names)
    for name in names:
        with pytest.raises(GorgonError, match=f"^{name} has shape"):
            update(state, **given | {name: given[name][..., 1:]})
