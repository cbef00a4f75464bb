"""Repacked blocks, against the gguf package's own dequantisation."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Kind

from gorgon.checkpoints.gguf.blocks import is_repacked, to_codes, weight_format
from gorgon.formats.weights import INTEGER_FORMATS, WEIGHT_FORMATS, Codes
from tests.support.gguf_blocks import random_rows
from tests.support.packed_weights import decode_weights

REPACKED = [kind for kind in Kind if is_repacked(kind)]
EXACT = {"Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "MXFP4"}  # their scales are float16 already


def test_every_common_type_is_repacked():
    assert {kind.name for kind in REPACKED} == EXACT | {"Q4_1", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"}


@pytest.mark.parametrize("kind", REPACKED, ids=lambda kind: kind.name)
def test_repacked_weights_differ_only_by_the_rounding_of_scales(kind):
    raw = random_rows(np.random.default_rng(0), kind, 37, 512)
    expected = dequantize(raw, kind)
    codes = to_codes(kind, raw)
    format = INTEGER_FORMATS[weight_format(kind)]
    peaks = np.abs(expected).reshape(37, -1, 32).max(axis=2).repeat(32, axis=1)
    assert (np.abs(format.dequantize(codes) - expected) <= 1e-6 * peaks).all()

    decoded = decode_weights(format.repack(codes), format.name)[:37]
    halves = [None if each is None else np.float32(np.float16(each)) for each in (codes.scales, codes.offsets)]
    rounded = format.dequantize(Codes(format.name, codes.codes, *halves))
    np.testing.assert_array_equal(np.float32(decoded), expected if kind.name in EXACT else rounded)


@pytest.mark.parametrize("kind", REPACKED, ids=lambda kind: kind.name)
def test_stacked_experts_and_empty_runs_keep_their_axes(kind):
    raw = random_rows(np.random.default_rng(0), kind, 6, 256)
    stacked = to_codes(kind, raw.reshape(2, 3, -1))
    np.testing.assert_array_equal(stacked[1].codes, to_codes(kind, raw[3:]).codes)
    np.testing.assert_array_equal(stacked[1].scales, to_codes(kind, raw[3:]).scales)
    assert to_codes(kind, raw[:0]).codes.shape == (0, 256)


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "IQ1_S", "IQ2_XXS", "IQ3_S", "TQ2_0", "NVFP4"])
def test_other_types_get_the_next_wider_format(name):
    weights, size = GGML_QUANT_SIZES[Kind[name]]
    assert weight_format(Kind[name]) == ("q5" if name == "NVFP4" else "q4")
    assert WEIGHT_FORMATS[weight_format(Kind[name])].bytes_per_weight > size / weights
    assert {weight_format(kind) for kind in (Kind.F32, Kind.F16, Kind.BF16)} == {"f16"}
