import os
import time

import numpy as np
import pytest

from gorgon.tir_kernels.cpu.builder import CpuBuilder
from tests.tir_kernels.cpu.harness import Library


@pytest.fixture(scope="module")
def run():
    """Loops of 0 to `most` tasks back to back, so that late threads meet the next loop."""
    k = CpuBuilder("count")
    rounds = k.scalar("rounds")
    most = k.scalar("most")
    counts = k.tensor("counts", "int32", (rounds, most))
    late = k.tensor("late", "int32", (1,))
    with k.loop(rounds) as turn:
        tasks = k.let(turn % (most + 1))
        with k.parallel(tasks) as task:
            # Slow enough for threads to overlap; the result is stored so that the work stays.
            noise = k.register(1.0, "float32")
            with k.loop(task % 7 * 100):
                noise.value = noise.value * 0.999 + 0.002
            with k.when(noise.value > 0.0):
                counts[turn, task] = counts[turn, task] + 1
        with k.loop(tasks) as task, k.when(counts[turn, task] < 1):
            late[0] = late[0] + 1
    return Library("portable", {"count": k.finish()})


@pytest.mark.parametrize("threads", [1, 2, 3, 2 * os.cpu_count() + 3])
def test_every_task_runs_once_before_its_loop_ends(run, threads):
    rounds = 3000
    most = 40
    with run.threads(threads):
        for _ in range(3):
            counts = np.zeros((rounds, most), np.int32)
            late = np.zeros(1, np.int32)
            run("count", rounds=rounds, most=most, counts=counts, late=late)
            assert np.array_equal(counts, np.arange(most) < np.arange(rounds)[:, None] % (most + 1))
            assert late[0] == 0
            time.sleep(0.02)  # the workers fall asleep


def test_a_pool_needs_a_thread(run):
    assert run.native.gorgon_pool_create(0) is None
