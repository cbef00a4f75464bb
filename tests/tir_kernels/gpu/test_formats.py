"""A GPU reads each format through one decoder or codec, and names a format for which it has none."""

from dataclasses import dataclass

import pytest

from gorgon import GorgonError
from gorgon.formats.kv import KV_FORMATS, FloatKvFormat
from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.formats.weights.symmetric import SymmetricFormat
from gorgon.formats.weights.table import IQ4_LEVELS, TableFormat
from gorgon.tir_kernels.cuda.architectures import ARCHITECTURES
from gorgon.tir_kernels.cuda.schedules import CudaSchedules
from gorgon.tir_kernels.gpu.schedules import GpuSchedules
from gorgon.tir_kernels.ops.attention import CacheShape, CommitKv, PagedAttention, RopeAndStore
from gorgon.tir_kernels.ops.experts import ExpertMatmul
from gorgon.tir_kernels.ops.linear import Dequantize, Embed, Matmul
from tests.support.programs import CAPACITY


@dataclass(frozen=True)
class Codebook(SymmetricFormat):
    """It has the size of q4, so a kernel that went by sizes would read it as that."""


@dataclass(frozen=True)
class BrainFloatKv(FloatKvFormat):
    pass


def assert_refused(operators, message):
    for kind in (GpuSchedules, CudaSchedules):
        schedules = kind(ARCHITECTURES["sm_90"], CAPACITY)
        for operator in [each for each in operators if type(each) in schedules.table]:
            with pytest.raises(GorgonError, match=f"{message}; choose another format"):
                schedules.kernels(operator)


@pytest.mark.parametrize("format", [Codebook("nf4", bits=4), WEIGHT_FORMATS["f32"]], ids=lambda format: format.name)
def test_weights_without_a_decoder(format):
    operators = [kind(format, 64, 64) for kind in (Matmul, Embed, Dequantize)]
    operators.append(ExpertMatmul(format, experts=4, top_k=2, hidden=64, width=32, activation="swiglu"))
    assert_refused(operators, f"no decoder for {format.name} weights")


@pytest.mark.parametrize("table", [range(-5, 11), (-128, *IQ4_LEVELS[1:])], ids=["mixed signs", "-128"])
def test_a_table_that_cuda_cannot_look_up(table):
    format = TableFormat("odd", bits=4, table=tuple(table))
    assert_refused([Matmul(format, 64, 64)], "no decoder for odd weights")


@pytest.mark.parametrize("format", [BrainFloatKv("bf16", "float16"), KV_FORMATS["f32"]], ids=lambda format: format.name)
def test_a_cache_without_a_codec(format):
    cache = CacheShape(layers=1, heads=4, kv_heads=2, head_size=32, format=format)
    operators = [RopeAndStore(cache, pairs=16, scale=1.0), PagedAttention(cache), CommitKv(cache)]
    assert_refused(operators, f"no codec for a {format.name} K/V cache")
