"""Three tiny models that answer differently, and servers of several of them."""

from contextlib import contextmanager

import pytest

from gorgon import Engine
from gorgon.runtime.scheduling.memory import Footprint
from tests.support import tiny
from tests.support.server import TINY_FLAGS, serving

NAMES = ("ant", "bee", "cat")
GREEDY = {"prompt": "Hi", "max_tokens": 8, "temperature": 0}


class Trio:
    """They have the config of `roomy_folder`, and so share its library."""

    def __init__(self, parent):
        self.folders = {}
        self.answers = {}
        for seed, name in enumerate(NAMES):
            model = tiny.make_model(seed, max_position_embeddings=tiny.LONG_CONTEXT)
            self.folders[name] = tiny.save(model, parent / name)
            with Engine(self.folders[name], "f32", "lookup", threads=1) as engine:
                self.answers[name] = engine.generate(**GREEDY).text
                self.footprint = Footprint.of(engine.manifest)
        assert len(set(self.answers.values())) == len(NAMES)

    def room_for_one(self, tokens=20_000):
        """Returns the flags of a budget that one model fills, with that context."""
        return "--max-memory", self.footprint.fixed + self.footprint.sequence(tokens)

    @contextmanager
    def serving(self, *flags, names=NAMES[:2], **options):
        with serving(*(self.folders[name] for name in names), *TINY_FLAGS, *flags, **options) as server:
            yield server


@pytest.fixture(scope="session")
def trio(tmp_path_factory):
    return Trio(tmp_path_factory.mktemp("trio"))


def loaded(server):
    return [entry["id"] for entry in server.http.get("/v1/models").json()["data"] if entry["loaded"]]
