"""Costs are learnt from made-up steps, through noise, interruptions and a change of load."""

import numpy as np
import pytest

from tests.runtime.native.support import PROGRAMS, SOURCES, run

DEVICES = {
    "memory-bound": lambda rows: np.maximum(1, rows / 20),
    "compute-bound": lambda rows: 0.4 + 0.6 * rows,
    "between": lambda rows: 0.9 + 0.1 * rows,
}


@pytest.fixture(scope="module")
def learner(tmp_path_factory):
    program = tmp_path_factory.mktemp("costs") / "learn"
    run("cc", PROGRAMS / "learn_costs.c", SOURCES / "core" / "costs.c", f"-I{SOURCES}", "-lm", "-o", program)
    return program


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("steps", "tolerance"), [(40, 0.25), (400, 0.15)])
def test_costs_converge(learner, device, steps, tolerance):
    cost, generator = DEVICES[device], np.random.default_rng(0)
    rows = generator.choice([1, 2, 3, 4, 6, 8, 12, 16, 40], steps)
    load = 0.01 * np.where(np.arange(steps) < steps // 2, 1, 1.6) * generator.lognormal(0, 0.04, steps)
    seconds = load * cost(rows) * np.where(generator.random(steps) < 0.04, 6, 1)
    lines = "\n".join(f"{count} {time} {0.3 * level}" for count, time, level in zip(rows, seconds, load, strict=True))
    *learnt, level = map(float, run(learner, input=lines.encode()).split())
    sizes = np.array([1, 2, 4, 8, 16, 40])
    np.testing.assert_allclose(np.array(learnt)[sizes - 1], cost(sizes), rtol=tolerance)
    assert level == pytest.approx(0.3, rel=tolerance)
