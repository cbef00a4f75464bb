from tests.support.scripted_server import scripted, scripted_folder  # noqa: F401 - fixtures
from tests.support.server import guarded, letters, server  # noqa: F401 - fixtures
from tests.support.several import trio  # noqa: F401 - a fixture
