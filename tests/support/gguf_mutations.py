"""What a damaged GGUF may do: open and read, or give one line that names it."""

from gorgon import GorgonError
from gorgon.checkpoints.gguf.checkpoint import GgufCheckpoint
from gorgon.compiler.models import check_family, with_defaults

ODD_VALUES = (None, 0, 1, -1, 7, 2**31 - 1, 2**62, True, 0.5, 1e38, float("nan"), "", "8\n", [2], [0.5], ["a"])
_LONGEST_REASON = 400


def is_refused(path):
    try:
        checkpoint = GgufCheckpoint("model", path)
        for name, shape in checkpoint.shapes.items():
            assert checkpoint.read(name).shape == shape
    except GorgonError as error:
        message = str(error)
        assert str(path) in message and message.isprintable() and len(message) < len(str(path)) + _LONGEST_REASON
        return True
    return False


def check_config(path):
    """A file that opens must not be refused later, by a message about a config.json that it does not have."""
    config = GgufCheckpoint("model", path).config
    check_family(config, "model")
    with_defaults(config)
