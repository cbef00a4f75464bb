"""A test that takes `gpu` runs twice: on the emulator, and under the marker `gpu` on a real one."""

import functools
import importlib.util
import os

import pytest

from gorgon.compiler.backends.cuda import CudaBackend
from gorgon.runtime.backends.cuda.driver import find_gpu
from tests.support.cuda import models
from tests.support.cuda.emulator import Emulator


def _too_slow_to_emulate(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("gpu") == "emulated" and parameters.get("name") in models.MODELS.keys() - models.EMULATED


def pytest_collection_modifyitems(config, items):
    """Deselects the emulated runs of all but the small models."""
    config.hook.pytest_deselected(items=[item for item in items if _too_slow_to_emulate(item)])
    items[:] = [item for item in items if not _too_slow_to_emulate(item)]


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if not importlib.util.find_spec("tvm"):
        pytest.skip("the emulated GPU needs TVM")
    own = tmp_path_factory.getbasetemp()
    return Emulator((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "emulator")  # workers share it


@pytest.fixture(scope="session")
def bundles(tmp_path_factory):
    @functools.cache
    def made(name, kind, architecture):
        return models.make(name, tmp_path_factory.mktemp(f"{kind}-{name}"), (architecture,))

    return made


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, bundles, monkeypatch):
    """Takes a model's name, and gives its bundle for a GPU that is then plugged in."""
    monkeypatch.delenv("GORGON_DEVICE")
    if request.param == "real":
        variant = find_gpu().best_variant(CudaBackend.variants)
        return lambda name: bundles(name, "real", variant)
    emulator = request.getfixturevalue("emulator")

    def made(name):
        emulator.become(models.MODELS[name].capability)
        return bundles(name, "emulated", find_gpu().best_variant(CudaBackend.variants))

    emulator.plug_in(monkeypatch)
    return made
