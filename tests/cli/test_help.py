"""`--help` and `--version`."""

import re
import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import gorgon
from gorgon.cli.main import app
from tests.support.terminal import run


def commands(command, words=()):
    yield words
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, name))


def panels(*words):
    """Returns the first word of each row, by the panel's title."""
    text = re.sub(r"\x1b\[[\d;]*m", "", run(*words, "-h").stdout)
    boxes = re.findall(r"╭─ (.*?) ─+╮(.*?)╰", text, re.DOTALL)
    return {title: re.findall(r"^│ (\S+)", rows, re.MULTILINE) for title, rows in boxes}


def test_version():
    result = run("--version")
    assert (result.returncode, result.stdout) == (0, f"gorgon {gorgon.__version__}\n")


@pytest.mark.parametrize("words", list(commands(get_command(app))), ids=" ".join)
def test_every_command_takes_h(words):
    result = CliRunner().invoke(app, [*words, "-h"])
    assert result.exit_code == 0
    assert result.output == CliRunner().invoke(app, [*words, "--help"]).output


def test_commands_and_flags_are_grouped():
    groups = panels()
    assert groups["Run a model"] == ["run", "chat", "serve"]
    assert "Commands" not in groups  # where one without a group would be
    groups = panels("run")
    assert groups["Options"] == ["--prompt", "--file", "--system", "--raw", "--image", "--help"]
    assert "--draft-rows" in groups["Speculation"]
    assert "--temperature" in groups["Sampling"]
    assert panels("serve")["Options"] == ["--help"]


@pytest.mark.parametrize("arguments", [["--version"], ["run", "--help"]], ids=" ".join)
def test_nothing_heavy_is_imported(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gorgon", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = set(re.findall(r"\| +(\w+)", log))
    assert "typer" in imported
    assert not imported & {"numpy", "tvm", "torch", "transformers", "prompt_toolkit", "huggingface_hub", "fastapi"}
