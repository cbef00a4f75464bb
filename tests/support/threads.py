import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The references make many small calls, which crawl when a second thread has to wait for a core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
