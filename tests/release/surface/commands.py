"""The commands, their flags as `--help` lists them, and the environment variables that they read."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from tests.release.support import GORGON, gorgon

_COMMANDS = (
    *("chat", "serve", "package", "compile", "convert", "train-heads", "calibrate", "check", "bench"),
    *("cache list", "cache clear"),
)
_SETTING = "/missing/setting"


def observe(release):
    facts = set()
    for command in _COMMANDS:
        facts |= _flags(command)
    with tempfile.TemporaryDirectory() as folder:
        return facts | _variables(release, Path(folder))


def _flags(command):
    text = gorgon(*command.split(), "--help", TYPER_USE_RICH="0")
    facts = {f"gorgon {command} exists"}
    required = []
    # An entry starts two spaces in, and the further lines of its description start deeper.
    for entry in re.findall(r"^  (\S.*(?:\n {3,}.*)*)", text[text.index(":\n") :], re.MULTILINE):
        usage = re.split(r" {2,}|\n", entry)[0]
        names = re.findall(r"(?<!\S)--?[a-z][\w-]*", usage)
        takes_value = not usage.split()[-1].startswith("-")
        facts |= {f"gorgon {command} {name} {'takes a value' if takes_value else 'is a switch'}" for name in names}
        name = names[0] if names else "ARGUMENT"
        if default := re.search(r"default:\s+([^\];]+)", entry):
            value = "".join(default[1].split())  # a line may break inside it
            facts |= {f"gorgon {command} {each} defaults to {value}" for each in names or [name]}
        if re.search(r"required\]", entry):
            required.append(name)
    return facts | {f"gorgon {command} requires only ({', '.join(required)})"}


def _variables(release, folder):
    """Gives each variable a value that cannot work. A command that reads it fails, and names it or its value."""
    checkpoint = release / "checkpoints" / "llama"
    chat = ["chat", checkpoint, "-p", "Hello", "--max-tokens", "1"]
    compile_for = ["compile", checkpoint, "-o", folder / "bundle", "--target"]
    config = folder / "android.json"
    config.write_text(json.dumps({"device": "android", "model_list": [{"model": str(checkpoint), "model_id": "a"}]}))
    package = ["package", "--package-config", config, "-o", folder / "dist"]
    readers = {
        "GORGON_JIT_POLICY": chat,
        "MLC_JIT_POLICY": chat,
        "GORGON_DEVICE": chat,
        "GORGON_ISA": chat,
        "CC": [*compile_for, "host"],
        "GORGON_CC_AARCH64": [*compile_for, "linux-aarch64"],
        "CUDACXX": [*compile_for, "cuda"],
        "ANDROID_NDK": package,
        "ANDROID_NDK_HOME": package,
        "ANDROID_NDK_ROOT": package,
    }
    environment = {name: value for name, value in os.environ.items() if name not in readers}
    facts = set()
    for variable, arguments in readers.items():
        variables = {**environment, variable: _SETTING}
        result = subprocess.run([*GORGON, *arguments], capture_output=True, text=True, env=variables)
        is_named = variable in result.stderr or _SETTING in result.stderr
        facts.add(f"a bad {variable} exits with {result.returncode}, and is named: {is_named}")
    for policy in ("ON", "OFF", "REDO", "READONLY"):
        gorgon("cache", "list", GORGON_JIT_POLICY=policy)
        facts.add(f"GORGON_JIT_POLICY takes {policy}")
    listed = gorgon("cache", "list", GORGON_HOME=str(folder))
    return facts | {f"GORGON_HOME holds the cache: {str(folder) in listed}"}
