"""Draft trees that a test dictates."""

from tests.support import tiny

PROMPT = [*tiny.prompt(54), 70]  # ends on a whole character; the answer crosses two page boundaries


def drafted(engine, hints, **options):
    """Generates with trees from `hints(tokens generated so far)`."""
    engine._loop.stepper.hints = lambda job: hints(len(job.tokens) - job.prompt_length)
    try:
        return engine.generate(PROMPT, **options)
    finally:
        engine._loop.stepper.hints = None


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
