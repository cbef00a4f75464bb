"""Runs a function in a forked child."""

import json
import os
import signal
import traceback

_HANG_SECONDS = 60


def in_child(work):
    """Returns what `work` returns there, as JSON carries it. A child that hangs is ended, and fails the test."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_HANG_SECONDS)
            os.write(writing, json.dumps(work()).encode())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        result = pipe.read()
    assert os.waitpid(child, 0)[1] == 0, "the child hung"
    return json.loads(result)


def failure(call):
    """Returns the message of what the call raises."""
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"
