"""In a forked child, every call on an inherited model returns."""

import ctypes
import os
import signal
import threading

from tests.runtime.native.binding import NativeError
from tests.runtime.native.support import GREEDY
from tests.support.forking import failure, in_child

FORKED = "the model's threads did not survive a fork; open it in each process"


def test_every_call_fails_and_the_parent_goes_on(runtime, bundle):
    with runtime.open(bundle, threads=2) as model, model.session() as session, model.session() as busy:
        expected = session.generate("Hi", **GREEDY).token_ids
        stop = threading.Event()

        def keep_the_lock_busy():
            while not stop.is_set():
                busy.generate("Ho", **GREEDY)

        def child():
            size = ctypes.c_size_t()
            calls = (
                model.session,
                session.reset,
                lambda: session.statistics,
                lambda: session.generate("Hi"),
                lambda: session.generate([{"role": "user", "content": "Hi"}]),
                lambda: session.request({"prompt": "Hi"}),
                lambda: runtime.call("get_learned", model.handle, None, ctypes.c_size_t(0), ctypes.byref(size)),
                lambda: runtime.call("set_learned", model.handle, b"", ctypes.c_size_t(0)),
            )
            errors = [failure(call) for call in calls]
            for handle in (session, busy, model):
                failure(lambda: runtime.open("nowhere"))  # sets another error
                handle.close()
                errors.append(f"NativeError: ARGUMENT: {runtime.c.gorgon_last_error().decode()}")
            with runtime.open(bundle, threads=2) as own, own.session() as fresh:
                return sorted(set(errors)), fresh.generate("Hi", **GREEDY).token_ids

        thread = threading.Thread(target=keep_the_lock_busy)
        thread.start()
        try:
            assert in_child(child) == [[f"NativeError: ARGUMENT: {FORKED}"], expected]
        finally:
            stop.set()
            thread.join()
        assert session.generate("Hi", **GREEDY).token_ids == expected


def test_an_answer_ends_in_a_child_that_its_callback_forked(runtime, bundle):
    children = []

    def fork_once(answer):
        if not children:
            children.append(os.fork())
            if children == [0]:
                signal.alarm(60)

    with runtime.open(bundle, threads=2) as model, model.session() as session:
        message = ""
        try:
            answer = session.generate("Hi", fork_once, **GREEDY)
        except NativeError as error:
            message = str(error)
        finally:
            if children == [0]:
                os._exit(0 if FORKED in message else 1)
    assert os.waitpid(children[0], 0)[1] == 0 and len(answer.token_ids) == GREEDY["max_tokens"]
