import pytest

from tests.release.support import RELEASES


@pytest.fixture(scope="session", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder of what one release made."""
    return request.param
