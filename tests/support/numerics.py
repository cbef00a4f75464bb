"""Random inputs, and comparisons of arrays."""

import numpy as np


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{expected.itemsize}"))


def row_errors(actual, expected):
    """Returns the relative L2 error of each row."""
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
