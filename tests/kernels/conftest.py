import numpy as np
import pytest

from gorgon.host import runnable_isas


@pytest.fixture(scope="module", params=runnable_isas())
def isa(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
