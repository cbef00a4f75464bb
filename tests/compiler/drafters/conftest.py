import functools

import pytest
import tvm  # noqa: F401 - libraries then compile in this process, which is quicker

from tests.compiler.drafters.layouts import WRITERS
from tests.support.threads import one_thread  # noqa: F401 - a fixture


@pytest.fixture(scope="session")
def drafters(tiny_model, tmp_path_factory):
    """Gives the folder and the reference of a layout, which is saved once."""

    @functools.cache
    def saved(layout):
        folder = tmp_path_factory.mktemp("drafters") / layout
        return folder, WRITERS[layout](tiny_model, folder)

    return saved
