import shutil

import pytest
import tvm  # noqa: F401 - libraries then compile in this process, which is quicker

from tests.runtime.native.binding import Runtime
from tests.runtime.native.support import SOURCES, build, make_bundle, run


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The runtime as `cmake --install` leaves it, after a move."""
    folder = tmp_path_factory.mktemp("native")
    build(SOURCES, folder / "build", CMAKE_COMPILE_WARNING_AS_ERROR="ON")
    run("cmake", "--install", folder / "build", "--prefix", folder / "first", "--strip")
    shutil.rmtree(folder / "build")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="session")
def runtime(installed):
    return Runtime(next((installed / "lib").glob("libgorgon.[sd]*")))


@pytest.fixture(scope="session")
def bundle(tiny_folder, tmp_path_factory):
    return make_bundle(tiny_folder, tmp_path_factory.mktemp("bündle"))


@pytest.fixture(scope="session")
def drafting_bundle(tiny_folder, drafters, tmp_path_factory):
    return make_bundle(tiny_folder, tmp_path_factory.mktemp("drafting"), "eagle3", drafters("eagle3-original")[0])


@pytest.fixture
def copied(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


@pytest.fixture
def model(runtime, bundle):
    with runtime.open(bundle) as model:
        yield model


@pytest.fixture
def session(model):
    with model.session() as session:
        yield session
