import numpy as np
import pytest

from gorgon.support.host import runnable_isas
from tests.tir_kernels.cpu import x86
from tests.tir_kernels.cpu.emulator import OLDEST_CPU

# Variants with the same registers differ only in their int8 dot products, so the best of each kind stands for all.
_TWINS = {"avx512": "avx512_vnni", "avx2": "avx_vnni"}
_DISTINCT = [isa for isa in runnable_isas() if _TWINS.get(isa) not in runnable_isas()]


@pytest.fixture(scope="module", params=_DISTINCT)
def isa(request):
    return request.param


@pytest.fixture(scope="module", params=dict.fromkeys([*_DISTINCT, "neon"]))
def any_isa(request):
    """Adds ARM, emulated if need be. Its variants differ only in their int8 dot products."""
    return request.param


@pytest.fixture(scope="module", params=dict.fromkeys([*runnable_isas(), *OLDEST_CPU]))
def matmul_isa(request):
    """Adds every ARM variant, each emulated on the oldest CPU that should run it."""
    return request.param


@pytest.fixture(scope="module", params=dict.fromkeys([*x86.VARIANTS, *runnable_isas(), *OLDEST_CPU]))
def every_isa(request):
    """Adds the x86 variants that this CPU lacks, emulated too."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
