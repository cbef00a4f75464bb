import functools

import pytest
import torch
import tvm  # noqa: F401 - libraries then compile in this process, which is quicker

from tests.drafters.layouts import WRITERS


@pytest.fixture(autouse=True)
def one_thread():
    """The references make many small calls, which crawl when a second thread has to wait for a core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def drafters(tiny_model, tmp_path_factory):
    """Gives the folder and the reference of a layout, which is saved once."""

    @functools.cache
    def saved(layout):
        folder = tmp_path_factory.mktemp("drafters") / layout
        return folder, WRITERS[layout](tiny_model, folder)

    return saved
