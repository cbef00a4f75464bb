import pytest

from gorgon import Engine
from tests.support import tiny


@pytest.fixture(scope="session", autouse=True)
def gorgon_home(tmp_path_factory):
    """One JIT cache for the whole run, so that each library is compiled once."""
    with pytest.MonkeyPatch.context() as patch:
        home = tmp_path_factory.mktemp("home")
        patch.setenv("GORGON_HOME", str(home))
        patch.setenv("GORGON_DEVICE", "cpu")  # the tests of GPUs ask for one by name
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
