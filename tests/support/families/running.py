"""How the families' tests run a saved case."""

from gorgon import Engine
from tests.support import tiny

TOKENS = tiny.prompt(300)  # several pages and windows, and more than one prefill chunk


def load(folder):
    return Engine(folder, "f32", "off", threads=1, context_window_size=512)
