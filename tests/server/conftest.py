import pytest

from tests.support.scripted_server import scripted, scripted_folder  # noqa: F401 - fixtures
from tests.support.server import guarded, letters, server, serving  # noqa: F401 - fixtures
from tests.support.several import trio  # noqa: F401 - a fixture


@pytest.fixture(scope="session")
def seeing_server(seeing_arguments):
    with serving(*seeing_arguments, "--max-body", 100_000, "--max-image-body", 8_000_000) as running:
        yield running
