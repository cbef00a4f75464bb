"""What the library's log looks like: to a Python caller, through a pipe and on a terminal. Each is a real process."""

import os
import pty
import re
import subprocess
import sys

import pytest

WORK = """
import logging
from gorgon.support.progress import stage
from gorgon.training.progress import TimedStage

logger = logging.getLogger("gorgon.anywhere")
with stage("Compiling [tiny]") as report:
    report(0.5)
    logger.warning("100% odd")
logger.warning("open port", extra={"label": "warning"})
logger.info("Serving")
logger.debug("a detail")
with TimedStage("training", 600, 0) as training:
    training.show("step 10")
    training.show("step 20")
"""
AS_THE_COMMAND = "from gorgon.cli.log import show_log; show_log()"


def run(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True)


def on_a_terminal(source):
    """Returns what the process wrote to stderr, with and without the terminal's control sequences."""
    reader, writer = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120", "PYTHONUTF8": "1"}
    written = b""
    with (
        subprocess.Popen([sys.executable, "-c", source], stderr=writer, env=environment),
        os.fdopen(reader, "rb", 0) as pipe,
    ):
        os.close(writer)
        try:
            while chunk := pipe.read(4096):
                written += chunk
        except OSError:  # how Linux reports that the other end has closed
            pass
    return written.decode(), re.sub(r"\x1b\[[\d;?]*\w", "", written.decode())


def test_a_caller_who_configures_nothing_sees_warnings_and_slow_stages():
    assert run(WORK).stderr.splitlines() == ["Compiling [tiny]...", "100% odd", "open port"]


def test_a_caller_can_silence_the_log():
    assert run(f"import logging; logging.getLogger('gorgon').setLevel('ERROR'){WORK}").stderr == ""


def test_a_caller_can_redirect_the_log():
    result = run(
        f"import logging, sys; logging.getLogger('gorgon').addHandler(logging.StreamHandler(sys.stdout)){WORK}"
    )
    assert result.stderr == ""
    assert result.stdout.splitlines() == ["Compiling [tiny]...", "100% odd", "open port"]


@pytest.mark.parametrize("root_logger", ["", "import logging; logging.basicConfig(); "], ids=["plain", "configured"])
def test_the_command_writes_each_line_once_to_a_pipe(root_logger):
    result = run(root_logger + AS_THE_COMMAND + WORK)
    assert result.stdout == ""
    assert result.stderr.splitlines() == [
        "Compiling [tiny]...",
        "note: 100% odd",
        "warning: open port",
        "Serving",
        "training: 0/600 s, step 10",
    ]


def test_a_slow_stage_writes_a_few_lines_to_a_pipe():
    slow = """
import time
from gorgon.support.progress import stage
with stage("Converting") as report:
    for percent in range(100):
        time.sleep(0.025)
        report(percent / 100)
"""
    first, *lines = run(AS_THE_COMMAND + slow).stderr.splitlines()
    percents = [int(re.fullmatch(r"Converting: (\d+)%", line)[1]) for line in lines]
    assert first == "Converting..."
    assert 2 <= len(percents) <= 4
    assert percents == sorted(set(percents)) and percents[-1] == 100


def test_the_command_draws_bars_on_a_terminal():
    _, text = on_a_terminal(AS_THE_COMMAND + WORK)
    assert re.search(r"✓ Compiling \[tiny\] ━+ 0:00:\d\d", text)
    assert re.search(r"training .* \d+/600 s, step 20", text)
    assert "note: 100% odd\r\n" in text
    assert "Compiling [tiny]..." not in text


def test_a_failed_stage_gets_no_tick_and_gives_the_cursor_back():
    failing = "\nfrom gorgon.support.progress import stage\nwith stage('Compiling'): raise SystemExit"
    raw, text = on_a_terminal(AS_THE_COMMAND + failing)
    assert "Compiling" in text
    assert "✓" not in text
    assert re.findall(r"\x1b\[\?25(\w)", raw) == ["l", "h"]  # hide, then show
