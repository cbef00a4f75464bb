import numpy as np
import pytest

from gorgon.support.host import runnable_isas
from tests.tir_kernels.cpu.emulator import OLDEST_CPU


@pytest.fixture(scope="module", params=runnable_isas())
def isa(request):
    return request.param


@pytest.fixture(scope="module", params=dict.fromkeys([*runnable_isas(), "neon"]))
def any_isa(request):
    """Adds ARM, emulated if need be. Its variants differ only in their int8 dot products."""
    return request.param


@pytest.fixture(scope="module", params=dict.fromkeys([*runnable_isas(), *OLDEST_CPU]))
def matmul_isa(request):
    """Adds every ARM variant, each emulated on the oldest CPU that should run it."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
