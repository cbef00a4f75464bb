"""Weight and K/V formats, against a decoder that shares no code with them and against numpy's own rounding."""

import numpy as np
import pytest

from gorgon.formats.kv import KV_FORMATS
from gorgon.formats.weights import INTEGER_FORMATS, WEIGHT_FORMATS, Codes
from tests.support.numerics import assert_same_bits, normal
from tests.support.packed_weights import decode_weights

ERROR_BOUNDS = {  # relative L2
    **{"f32": 0, "f16": 3e-4, "q8": 7e-3, "q6": 2.2e-2, "q5": 4.4e-2, "q4": 9e-2},
    **{"q6_halves": 2e-2, "q5_offset": 4e-2, "q4_offset": 8.2e-2, "iq4": 8.5e-2, "mxfp4": 0.11},
}


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
@pytest.mark.parametrize("shape", [(70, 77), (64, 96), (1, 1)])
def test_decode_reads_what_the_layout_describes(name, shape):
    format = WEIGHT_FORMATS[name]
    packed = format.encode(normal(np.random.default_rng(0), *shape))
    assert (packed.dtype, packed.shape) == (format.dtype, format.packed_shape(*shape))
    np.testing.assert_array_equal(format.decode(packed), np.float32(decode_weights(packed, name)))


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_encoded_weights_are_close_and_padded_with_rows_of_zeros(name):
    matrix = normal(np.random.default_rng(0), 70, 77)
    matrix[3] = 0
    decoded = decode_weights(WEIGHT_FORMATS[name].encode(matrix), name)
    assert np.linalg.norm(decoded[:70, :77] - matrix) <= ERROR_BOUNDS[name] * np.linalg.norm(matrix)
    assert not (decoded[3].any() or decoded[70:].any())


@pytest.mark.parametrize("name", INTEGER_FORMATS)
@pytest.mark.parametrize("shape", [(70, 77), (64, 96), (1, 1)])
def test_repacking_keeps_every_code(name, shape):
    format = INTEGER_FORMATS[name]
    rng = np.random.default_rng(0)
    parameters = np.float32(np.float16(rng.uniform(-1, 1, (2, shape[0], -(-shape[1] // format.scale_group)))))
    codes = rng.integers(0, 2**format.bits, shape, np.uint8)
    given = Codes(name, codes, parameters[0] * format.spacing, parameters[1] if format.has_offsets else None)
    decoded = decode_weights(format.repack(given), name)
    np.testing.assert_array_equal(np.float32(decoded[: shape[0], : shape[1]]), format.dequantize(given))
    assert not decoded[shape[0] :].any()


@pytest.mark.parametrize("name", ["q4", "q5", "q6"])
def test_importance_moves_errors_to_the_inputs_that_matter_least(name):
    rng = np.random.default_rng(0)
    matrix = normal(rng, 70, 77)
    importance = np.exp(2 * normal(rng, 77))

    def weighted_error(given):
        decoded = decode_weights(WEIGHT_FORMATS[name].encode(matrix, given), name)
        return ((decoded[:70, :77] - matrix) ** 2 @ importance).sum()

    assert weighted_error(importance) < 0.8 * weighted_error(None)


def test_a_float_cache_rounds_and_saturates():
    heads = np.float32([[0.1, -3.3, 1e6, -1e6]])
    assert_same_bits(KV_FORMATS["f32"].decode(KV_FORMATS["f32"].encode(heads)), heads)
    expected = np.float16([[0.1, -3.3, 65504, -65504]]).astype(np.float32)
    assert_same_bits(KV_FORMATS["f16"].decode(KV_FORMATS["f16"].encode(heads)), expected)
