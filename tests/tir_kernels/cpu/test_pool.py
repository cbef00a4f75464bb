import ctypes
import os
import threading
import time

import numpy as np
import pytest

from gorgon.tir_kernels.cpu.builder import CpuBuilder
from tests.tir_kernels.cpu.harness import ENTRY, Library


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


@pytest.mark.parametrize("slow_caller", [True, False])
def test_the_others_take_the_tasks_of_a_slow_thread(run, slow_caller):
    """One thread stays in its first task until all the others are done, so its own run has to be stolen."""
    tasks = 30
    caller = threading.get_ident()
    task_type = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    launch_type = ctypes.CFUNCTYPE(ctypes.c_int, task_type, ctypes.c_void_p, ctypes.c_int)
    changed = threading.Condition()
    stuck = []
    done = []

    @task_type
    def task(index, group, closure):
        with changed:
            if not stuck and (threading.get_ident() == caller) == slow_caller:
                stuck.append(index)
                changed.notify_all()
                changed.wait_for(lambda: len(done) == tasks - 1, timeout=10)
            changed.wait_for(lambda: stuck, timeout=10)
            done.append(index)
            changed.notify_all()
        return 0

    @ENTRY
    def loop(tensors, sizes):
        run.native.gorgon_pool_expect(tasks)
        launch = launch_type(ctypes.c_void_p.in_dll(run.native, "__TVMBackendParallelLaunch").value)
        return launch(task, None, 0)

    pool = run.native.gorgon_pool_create(3)
    run.native.gorgon_pool_run(pool, loop, None, None)
    run.native.gorgon_pool_destroy(pool)
    assert sorted(done) == list(range(tasks))
    assert done[-1:] == stuck


def test_a_pool_needs_a_thread(run):
    assert run.native.gorgon_pool_create(0) is None
