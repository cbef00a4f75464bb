import functools

import pytest
import tvm  # noqa: F401 - libraries then compile in this process, without a start-up each

from tests.compiler.drafters.conftest import one_thread  # noqa: F401


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives a case's torch model and its folder, which is saved once."""

    @functools.cache
    def save(case):
        model = case.make()
        return model, case.save(model, tmp_path_factory.mktemp(case.name))

    return save
