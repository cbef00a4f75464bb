"""Runs `gorgon` as a real process: through pipes, or on a pseudo-terminal at which the test types."""

import fcntl
import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager

GORGON = [sys.executable, "-m", "gorgon"]
PATIENCE = 300  # seconds; only a hang takes that long

ENTER = "\r"
ALT_ENTER = "\x1b\r"
UP = "\x1b[A"
CTRL_C = "\x03"
CTRL_D = "\x04"
PASTE_ON = "\x1b[?2004h"
PASTE_OFF = "\x1b[?2004l"


def run(*arguments, stdin=""):
    """`stdin` is text or bytes. The output comes as text, with its line endings as they were written."""
    data = stdin.encode() if isinstance(stdin, str) else stdin
    result = subprocess.run([*GORGON, *map(str, arguments)], input=data, capture_output=True, timeout=PATIENCE)
    result.stdout = result.stdout.decode()
    result.stderr = result.stderr.decode()
    return result


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


class Terminal:
    def __init__(self, process, descriptor):
        self.process = process
        self.descriptor = descriptor
        self.written = b""
        self._seen = 0

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def paste(self, text):
        """Like a terminal, marks the paste only if the program has asked for that."""
        text = text.replace("\n", "\r")
        is_marked = self.written.rfind(PASTE_ON.encode()) > self.written.rfind(PASTE_OFF.encode())
        self.type(f"\x1b[200~{text}\x1b[201~" if is_marked else text)

    def expect(self, pattern):
        """Waits for the pattern, and returns all that was written since the last one."""
        while not (match := re.compile(pattern.encode(), re.DOTALL).search(self.written, self._seen)):
            assert self._read(), f"{pattern!r} never came: {self.written[self._seen :]!r}"
        text = self.written[self._seen : match.end()].decode()
        self._seen = match.end()
        return text

    def wait_for_prompt(self):
        """Returns the lines that were shown between the last input and the next prompt."""
        self.expect(re.escape(PASTE_OFF))
        return re.sub(r"\x1b\[[\d;?]*\w|\r|>>>", "", self.expect(">>>")).strip()

    def enter(self, keys=""):
        self.type(keys + ENTER)
        return self.wait_for_prompt()

    def finish(self):
        """Returns the exit status, once all the output is read."""
        while self._read():
            pass
        return self.process.wait(PATIENCE)

    def _read(self):
        assert select.select([self.descriptor], [], [], PATIENCE)[0], self.written[self._seen :]
        try:
            chunk = os.read(self.descriptor, 65536)
        except OSError:  # how Linux reports that the other end has closed
            return False
        self.written += chunk
        return bool(chunk)


@contextmanager
def on_terminal(*arguments, stdout=None, **variables):
    """The terminal is the process's controlling one, so Ctrl-C is a key and not a signal from the test."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (40, 200))

    def take_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job inherits it as ignored

    # Nothing here answers a question about the cursor's position.
    environment = {**os.environ, "TERM": "xterm", "PYTHONUTF8": "1", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with subprocess.Popen(
        [*GORGON, *map(str, arguments)],
        stdin=theirs,
        stdout=stdout or theirs,
        stderr=theirs,
        env=environment | {name: str(value) for name, value in variables.items()},
        start_new_session=True,
        preexec_fn=take_terminal,
    ) as process:
        os.close(theirs)
        try:
            yield Terminal(process, ours)
        finally:
            process.kill()
            os.close(ours)
