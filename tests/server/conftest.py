import pytest

from tests.support.embedders import BERT_RERANKER
from tests.support.scripted_server import scripted, scripted_folder  # noqa: F401 - fixtures
from tests.support.server import guarded, letters, server, serving  # noqa: F401 - fixtures
from tests.support.several import trio  # noqa: F401 - a fixture


@pytest.fixture(scope="session")
def seeing_server(seeing_arguments):
    with serving(*seeing_arguments, "--max-body", 100_000, "--max-image-body", 8_000_000) as running:
        yield running


@pytest.fixture(scope="session")
def searching(embedder_folder, saved, tiny_folder):
    """A server of the embedder "e", the reranker "r" and the language model "g"."""
    models = (embedder_folder, saved(BERT_RERANKER)[1], tiny_folder)
    names = [word for name in "erg" for word in ("--model-name", name)]
    with serving(*models, *names, "--quantization", "f32", "--speculation", "off", "--threads", 1) as running:
        yield running
