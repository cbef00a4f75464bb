"""A test that takes `gpu` runs twice: on the emulator, and under the marker `gpu` on a real one."""

import functools
import importlib.util

import pytest

from gorgon.compiler.backends.cuda import CudaBackend
from gorgon.runtime.backends.cuda.driver import find_gpu
from tests.support.cuda import models
from tests.support.cuda.emulator import Emulator
from tests.support.workers import shared_folder


def _emulates(item, names):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("gpu") == "emulated" and parameters.get("name") in names


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(config, items):
    """Deselects the emulated runs of all but the small models, and marks some of the rest as slow."""
    too_large = models.MODELS.keys() - models.SMALL.keys()
    config.hook.pytest_deselected(items=[item for item in items if _emulates(item, too_large)])
    items[:] = [item for item in items if not _emulates(item, too_large)]
    for item in items:
        if _emulates(item, models.EMULATED_IN_SLOW_TESTS):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if not importlib.util.find_spec("tvm"):
        pytest.skip("the emulated GPU needs TVM")
    return Emulator(shared_folder(tmp_path_factory, "emulator"))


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
