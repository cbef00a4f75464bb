"""An app developer's folder, and ways to run what is packaged in it."""

import json
import shutil
import subprocess

import pytest

from gorgon.compiler.backends.cpu.platforms import HOST, Platform
from gorgon.packaging.apps.package import build_package
from gorgon.support import host

QUESTION = "Où est le 🦄?"
CHAT = [{"role": "user", "content": QUESTION}]


class Project:
    def __init__(self, root, checkpoint):
        self.folder = root / "mon appli été"
        self.config, self.dist = self.folder / "mlc-package-config.json", self.folder / "dist"
        self.checkpoint = self.folder / "modèles" / "petit modèle"
        shutil.copytree(checkpoint, self.checkpoint)

    def configure(self, device, *entries, **top_level):
        usual = {"model": "modèles/petit modèle", "model_id": "small", "bundle_weight": True}
        fields = {"device": device, "model_list": [{**usual, **entry} for entry in entries or [{}]], **top_level}
        self.config.write_text(json.dumps(fields, indent=2, ensure_ascii=False), encoding="utf-8")

    def package(self, device, *entries, use_sdk=False, **top_level):
        self.configure(device, *entries, **top_level)
        return build_package(self.config, self.dist, use_sdk)

    def move_away(self):
        moved = self.dist.rename(self.folder.with_name("ailleurs à côté"))
        shutil.rmtree(self.folder)
        return moved


def keep_one_variant(monkeypatch):
    """Each variant takes seconds to compile. The one kept for this architecture is the one that the engine runs."""

    def isas(platform):
        own = platform.architecture == HOST.architecture
        return (host.default_isa() if own else host.architecture_isas(platform.architecture)[-1],)

    monkeypatch.setattr(Platform, "isas", property(isas))


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def output_of(*command, timeout=300, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", timeout=timeout, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def chat_tokens(*command, question=QUESTION, count=24, **options):
    """Runs gorgon-chat in an empty environment."""
    flags = ("-p", question, "--token-ids", "--max-tokens", count, "--threads", 2)
    return [int(word) for word in output_of(*command, *flags, env={}, **options).split()]
