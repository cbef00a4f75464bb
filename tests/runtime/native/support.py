"""Builds, bundles and prompts for the embedded runtime's tests."""

import hashlib
import random
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import gorgon
from gorgon.formats.manifest import MANIFEST_FILE, Manifest
from gorgon.packaging.apps.text_export import export_text
from gorgon.packaging.jit.loading import model_files
from gorgon.runtime.backends.cpu.device import CpuDevice
from gorgon.runtime.config import EngineConfig
from gorgon.support.files import TEXT_FILES

SOURCES = Path(gorgon.__file__).parent / "runtime" / "native"
PROGRAMS = Path(__file__).parent / "c"
# A child inherits its parent's peak memory, so libFuzzer can limit only single allocations.
FUZZ_OPTIONS = ["-seed=1", "-rss_limit_mb=0", "-malloc_limit_mb=2048"]

GREEDY = {"max_tokens": 24, "ignore_eos": True, "temperature": 0}
# A drafter shares the target's sampling noise, so at this heat even a random one is often right.
HOT = {**GREEDY, "temperature": 2.5, "seed": 7}


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, timeout=600, check=False, **options)
    assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")[-6000:]
    return result.stdout.decode()


def build(source, folder, **settings):
    run("cmake", "-S", source, "-B", folder, *(f"-D{name}={value}" for name, value in settings.items()))
    run("cmake", "--build", folder, "--parallel", 2)
    return folder


def make_bundle(model, folder, speculation="off", draft=None):
    """From the JIT cache, where other tests have often compiled the same library."""
    config = EngineConfig(model=model, quantization="f32", speculation=speculation, draft=draft)
    files = model_files(config, CpuDevice.probe())
    texts = [files.text / name for name in TEXT_FILES if (files.text / name).exists()]
    for path in (files.library, *files.weights, *texts):
        shutil.copyfile(path, folder / path.name)
    export_text(folder, folder, check=False)
    seal(folder, replace(files.manifest, model="tiny"))
    return folder


def seal(folder, manifest=None, **changes):
    """Rewrites the manifest, with the hashes of the files as they now are."""
    paths = [path for path in folder.iterdir() if path.name != MANIFEST_FILE]
    files = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    replace(manifest or Manifest.read(folder), files=files, **changes).write(folder)


def text(length, seed=0):
    """Of that many tokens, and repetitive enough for lookup to propose."""
    return "".join(random.Random(seed).choices("abcde fgh", k=length))


def outcome(answer):
    return answer.token_ids, answer.text, answer.finish_reason


DAMAGES = {
    "missing": lambda path, data: path.unlink(),
    "empty": lambda path, data: path.write_bytes(b""),
    "cut": lambda path, data: path.write_bytes(data[:-1]),
    "longer": lambda path, data: path.write_bytes(data + b"x"),
    "changed": lambda path, data: path.write_bytes(data[:9] + b"#" + data[10:]),
    "folder": lambda path, data: (path.unlink(), path.mkdir()),
}
