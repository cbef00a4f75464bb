import functools
import shutil
from pathlib import Path

import pytest

from tests.release.support import RELEASES, gorgon

_SETTINGS = ("GORGON_JIT_POLICY", "MLC_JIT_POLICY", "GORGON_ISA", "GORGON_API_KEY")


@pytest.fixture(scope="session", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder of what one release made."""
    return request.param


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("release-home")


@pytest.fixture(scope="module", autouse=True)
def environment(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GORGON_HOME", str(home))
        patch.setenv("GORGON_DEVICE", "cpu")
        for name in _SETTINGS:
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def install(release, home):
    """Takes a folder of the release's GORGON_HOME, and puts it at the same place in today's for one test."""
    installed = []

    def copy(folder):
        installed.append(Path(shutil.copytree(folder, home / folder.relative_to(release / "home"))))

    yield copy
    for folder in installed:
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def converted(release, tmp_path_factory):
    """Takes a model's name, and gives the release's library for it as today's `gorgon convert` completes it."""

    @functools.cache
    def convert(model):
        bundle = shutil.copytree(release / "libraries" / model, tmp_path_factory.mktemp("converted") / model)
        gorgon("convert", release / "checkpoints" / model, "-o", bundle)
        return bundle

    return convert
