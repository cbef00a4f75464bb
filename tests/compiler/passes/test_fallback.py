"""Standard Relax operators, for which no one has written a kernel, against torch on every back end."""

import numpy as np
import pytest
import torch
from tvm import relax
from tvm.relax import op

from gorgon import GorgonError
from tests.support.numerics import assert_close, assert_same_bits, normal
from tests.support.programs import MAX_ROWS, device, loaded  # noqa: F401
from tests.support.standard_operators import CASES, EXPRESSIONS, WIDTH, program_of


@pytest.fixture(scope="module")
def run(device, tmp_path_factory):  # noqa: F811
    with loaded(program_of(EXPRESSIONS), device, tmp_path_factory.mktemp("fallback")) as library:

        def run(name, x, y):
            rows = len(x)
            library["x"][:rows] = x
            library["y"][:rows] = y
            library.state.row_count[0] = rows
            library.call("run", 1)
            return np.array(library[name][:rows])

        yield run


@pytest.mark.parametrize("name", CASES)
def test_a_standard_operator_matches_torch_in_any_batch(run, name):
    x, y = normal(np.random.default_rng(0), 2, MAX_ROWS, WIDTH)
    expected = CASES[name][1](torch.tensor(x).double(), torch.tensor(y).double())
    result = run(name, x, y)
    assert_close(result, expected.numpy(), 3e-5)
    assert_same_bits(run(name, x[7:10], y[7:10]), result[7:10])


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_type_that_a_gpu_lacks_is_named(device, tmp_path):  # noqa: F811
    program = program_of({"result": lambda g, x, y: op.astype(op.astype(x, "bfloat16"), "float32")})
    with (
        pytest.raises(GorgonError, match=r"computes in bf16.*use float32 or float16"),
        loaded(program, device, tmp_path),
    ):
        pass


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (lambda g, x, y: op.sort(x), "relax.sort, for which Gorgon has no kernel"),
        (lambda g, x, y: op.cumsum(x, axis=1), "cumsum, for which Gorgon has no kernel"),
        (lambda g, x, y: op.multiply(x, relax.const(np.ones(WIDTH, np.float32))), "declare it as a weight"),
    ],
)
def test_what_the_fallback_cannot_compile_is_named(device, tmp_path, expression, message):  # noqa: F811
    with pytest.raises(GorgonError, match=message), loaded(program_of({"result": expression}), device, tmp_path):
        pass
