import pytest

from tests.server.process import KEY, LONG_CONTEXT, PAGE, TINY_FLAGS, serving
from tests.support import tiny


@pytest.fixture(scope="session")
def server(tiny_folder, plain):
    """The tiny model with lookup drafts, whose answers `plain` must equal."""
    with serving(tiny_folder, *TINY_FLAGS) as running:
        yield running


@pytest.fixture(scope="session")
def letters(plain):
    """A logit bias that keeps the tiny model's answers printable, and away from their end."""
    return {str(plain.tokenizer.encode(letter)[0]): 50 for letter in "abcdefghijklmnop"}


@pytest.fixture(scope="session")
def roomy_folder(tmp_path_factory):
    """The tiny model with a context so long that an answer never ends before the test has acted."""
    model = tiny.make_model(max_position_embeddings=LONG_CONTEXT)
    return tiny.save(model, tmp_path_factory.mktemp("roomy"))


@pytest.fixture(scope="session")
def guarded(roomy_folder):
    flags = ("--max-queue", 2, "--max-body", 2000, "--allow-origin", PAGE, "--model-name", "org/name", "--top-k", 1)
    with serving(roomy_folder, *TINY_FLAGS, *flags, key=KEY) as running:
        yield running
