import tvm  # noqa: F401 - libraries then compile in this process, without a start-up each

from tests.support.threads import one_thread  # noqa: F401 - a fixture
