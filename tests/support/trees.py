"""Draft trees that a test dictates."""

from unittest import mock

from gorgon.formats.state import PAGE
from tests.support import tiny

PROMPT = [*tiny.prompt(54), 70]  # ends on a whole character; the answer crosses two page boundaries


def dictating(engine, hints):
    """While this is entered, the tree of each job's next step is `hints(job)`, as far as a tree holds it."""
    return mock.patch.object(engine.internals.stepper, "hints", lambda job: hints(job)[: PAGE - 1])


def drafted(engine, hints, **options):
    """Generates with trees from `hints(tokens generated so far)`."""
    with dictating(engine, lambda job: hints(len(job.tokens) - job.prompt_length)):
        return engine.generate(PROMPT, **options)


def chain(tokens):
    return [(token, parent) for parent, token in enumerate(tokens)]


def wrong(token, generator):
    return (token + generator.randrange(1, tiny.TOKENS)) % tiny.TOKENS


def random_tree(truth, generator):
    """A right path of random length, scattered among wrong branches that go on with the right tokens."""
    hints, depths, tip, right = [], [0], 0, generator.randrange(7)
    for _ in range(generator.choice([5, 20, 63])):
        extend = depths[tip] < min(right, len(truth)) and generator.random() < 0.4
        parent = tip if extend else generator.randrange(len(depths))
        token = truth[depths[parent]] if depths[parent] < len(truth) else 2
        hints.append((wrong(token, generator) if parent == tip and not extend else token, parent))
        depths.append(depths[parent] + 1)
        tip = len(hints) if extend else tip
    return hints
