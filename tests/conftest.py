import functools

import pytest

from benchmarks.llama_cpp import LlamaCpp
from gorgon import Engine
from gorgon.home import gorgon_home as find_home
from tests.support import tiny
from tests.support.drafters import blocks, layouts
from tests.support.workers import shared_folder

pytest_plugins = [
    "tests.support.cuda.fixtures",
    "tests.support.embedders",
    "tests.support.extended",
    "tests.support.seeing",
    "tests.support.skips",
]

_USERS_HOME = find_home()  # read before the tests move it


@pytest.fixture(scope="session", autouse=True)
def gorgon_home(tmp_path_factory):
    """Each worker has a home of its own, but all share one JIT cache, so that each library is compiled once."""
    with pytest.MonkeyPatch.context() as patch:
        home = tmp_path_factory.mktemp("home")
        (home / "jit").symlink_to(shared_folder(tmp_path_factory, "jit"))
        patch.setenv("GORGON_HOME", str(home))
        patch.setenv("GORGON_DEVICE", "cpu")  # the tests of GPUs ask for one by name
        patch.setenv("GORGON_WARM_SECONDS", "0")  # the tests of warming ask for it
        for name in ("GORGON_JIT_POLICY", "MLC_JIT_POLICY", "GORGON_ISA"):
            patch.delenv(name, raising=False)
        yield home


@pytest.fixture(scope="session")
def tiny_model():
    return tiny.make_model()


@pytest.fixture(scope="session")
def tiny_folder(tiny_model, tmp_path_factory):
    return tiny.save(tiny_model, tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def plain(tiny_folder):
    """The tiny model in f32, without speculation."""
    with Engine(tiny_folder, quantization="f32", speculation="off") as engine:
        yield engine


@pytest.fixture(scope="session")
def real_model():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def llama_cpp():
    """llama.cpp's source and programs, for slow tests. They take minutes to build, so the benchmarks' copy serves."""
    return LlamaCpp(None, threads=1, home=_USERS_HOME)


@pytest.fixture(scope="session")
def roomy_folder(tmp_path_factory):
    """The tiny model with a context so long that an answer never ends before the test has acted."""
    model = tiny.make_model(max_position_embeddings=tiny.LONG_CONTEXT)
    return tiny.save(model, tmp_path_factory.mktemp("roomy"))


@pytest.fixture(scope="session")
def drafters(tiny_model, tmp_path_factory):
    """Gives the folder and the reference of a layout, which is saved once."""

    @functools.cache
    def saved(layout):
        folder = tmp_path_factory.mktemp("drafters") / layout
        return folder, (layouts.WRITERS | blocks.WRITERS)[layout](tiny_model, folder)

    return saved


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives a case's torch model and its folder, which is saved once."""

    @functools.cache
    def save(case):
        model = case.make()
        return model, case.save(model, tmp_path_factory.mktemp(case.name))

    return save
