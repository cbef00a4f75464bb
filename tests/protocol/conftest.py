from tests.support.server import guarded, letters, server  # noqa: F401 - fixtures
