"""Makes what a user stores, with the release's own commands: heads, calibrations, bundles and libraries."""

import os
import shutil
from pathlib import Path

from tests.release.make.checkpoints import save_deepened
from tests.release.support import gorgon

HEADS = {"medusa": [], "chained": ["--int8"], "eagle3": []}  # each kind, with more flags
CALIBRATED = ("llama", "qwen2_moe", "qwen3_5_text")
LIBRARIES = ("qwen2_moe", "qwen3_5_text")


def make_heads(release):
    """`home` is a GORGON_HOME of the release, which keeps the heads where `train-heads` installed them."""
    home = Path(os.environ["GORGON_HOME"])
    for kind, flags in HEADS.items():
        model = release / "checkpoints" / "predictable"
        settings = ["--kind", kind, "--minutes", 1, "--context", 256, "--no-measure", *flags]
        # Products this small crawl when a second thread has to wait for a core.
        print(gorgon("train-heads", model, "-o", home / f"{kind}-run", *settings, OMP_NUM_THREADS="1"))
    (release / "home").mkdir(exist_ok=True)
    shutil.move(home / "heads", release / "home" / "heads")


def make_calibrations(release):
    for model in CALIBRATED:
        gorgon("calibrate", release / "checkpoints" / model, "--tokens", 2048)
    (release / "home").mkdir(exist_ok=True)
    shutil.move(Path(os.environ["GORGON_HOME"], "calibrations"), release / "home" / "calibrations")


def make_bundles(release):
    """Hosts drive heads and draft models through different entry points, so there is a bundle with each."""
    checkpoints = release / "checkpoints"
    [eagle3] = release.glob("home/heads/*/eagle3")
    deepened = Path(os.environ["GORGON_HOME"], "deepened")
    save_deepened(release, deepened)
    drafted = {
        "eagle3": (checkpoints / "predictable", "q8", eagle3),
        "model": (deepened, "q4", checkpoints / "predictable_draft"),
    }
    for name, (target, precision, draft) in drafted.items():
        settings = ["--target", "linux-x86_64", "--quantization", precision, "--draft", draft]
        gorgon("compile", target, "-o", release / "bundles" / name, *settings)
    for model in LIBRARIES:
        settings = ["--target", "linux-x86_64", "--quantization", "q4", "--speculation", "lookup", "--library-only"]
        gorgon("compile", checkpoints / model, "-o", release / "libraries" / model, *settings)
