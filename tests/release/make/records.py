"""Records what the release computes. This CPU must run every variant."""

import os
import re
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from gorgon import Engine
from tests.release.answers import FIXED_TREE, GREEDY, TEXT, answers, spell
from tests.release.logits import ALL, PROMPT, record_logits
from tests.release.make.stored import CALIBRATED, HEADS, LIBRARIES
from tests.release.support import VARIANTS, gorgon, read_json, write_json
from tests.release.surface import PARTS

_NEAR_TIE = 0.1  # between two logits; far more than a GPU's float16 inputs move them by


def make_logits(release):
    for model, precision in ALL:
        _record_logits(release, f"{model} {precision}", release / "checkpoints" / model, precision)


def make_calibrated_logits(release):
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, GORGON_HOME=home):
        shutil.copytree(release / "home" / "calibrations", Path(home, "calibrations"))
        for model in CALIBRATED:
            _record_logits(release, f"{model} calibrated", release / "checkpoints" / model, "q4")


def make_answers(release):
    bundles = {name: release / "bundles" / name for name in ("eagle3", "model")}
    for name, bundle in bundles.items():
        _record_logits(release, f"{name} bundle", bundle)
    recorded = {}
    with tempfile.TemporaryDirectory() as folder:
        for model in LIBRARIES:
            bundles[model] = shutil.copytree(release / "libraries" / model, Path(folder, model))
            gorgon("convert", release / "checkpoints" / model, "-o", bundles[model])
        for name, bundle in bundles.items():
            for variant in VARIANTS:
                with _engine(bundle, "auto", variant) as engine:
                    recorded[f"{name} {variant}"] = answers(engine)
    write_json(release / "answers.json", {**recorded, "gpu": _gpu_reference(release), "heads": _head_steps(release)})


def make_package_record(release):
    with tempfile.TemporaryDirectory() as folder:
        dist = Path(folder, "dist")
        gorgon("package", "--package-config", release / "mlc-package-config.json", "-o", dist)
        files = [path.relative_to(dist).as_posix() for path in dist.rglob("[!.]*") if path.is_file()]
        entries = read_json(dist / "bundle" / "mlc-app-config.json")["model_list"]
    patterns = [re.sub(r"-.*\.whl$", "-*.whl", name) for name in sorted(files)]  # a wheel's name has its version
    write_json(release / "package.json", {"files": patterns, "model_list": entries})


def make_surface(release):
    (release / "surface").mkdir(exist_ok=True)
    for name, part in PARTS.items():
        lines = [f"{fact}\n" for fact in sorted(part.observe(release))]
        (release / "surface" / f"{name}.txt").write_text("".join(lines), encoding="utf-8")


def _gpu_reference(release):
    """Returns the answer in float32 on the CPU."""
    with Engine(release / "checkpoints" / "predictable", "f32", speculation="off") as engine:
        output = engine.generate(TEXT, **GREEDY, logprobs=2)
    for entry in output.logprobs:
        (_, best), (_, second) = entry.top
        assert best - second > _NEAR_TIE, "a GPU could flip a token of this answer; choose another TEXT"
    return {"tokens": spell(output.token_ids), "logprobs": [round(entry.logprob, 4) for entry in output.logprobs]}


def _head_steps(release):
    recorded = {}
    for kind in HEADS:
        [heads] = release.glob(f"home/heads/*/{kind}")
        with Engine(release / "checkpoints" / "predictable", draft=heads) as engine:
            output = engine.generate(TEXT, **FIXED_TREE)
        recorded[kind] = {"tokens": spell(output.token_ids), "steps": output.steps}
    return recorded


def _record_logits(release, name, model, precision="auto"):
    for variant in VARIANTS:
        with _engine(model, precision, variant) as engine:
            record_logits(release, f"{name} {variant}", engine.logits(PROMPT))


@contextmanager
def _engine(model, precision, variant):
    with patch.dict(os.environ, GORGON_ISA=variant), Engine(model, precision, speculation="off") as engine:
        assert engine._library.isa == variant
        yield engine
