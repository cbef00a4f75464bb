"""Records what the release computes."""

import os
from unittest.mock import patch

from gorgon import Engine
from tests.release.logits import PROMPT, record_logits
from tests.release.support import VARIANTS
from tests.release.test_logits import ALL


def make_logits(release):
    for model, precision in ALL:
        record_variants(release, f"{model} {precision}", release / "checkpoints" / model, precision)


def record_variants(release, name, model, precision="auto"):
    """Records the logits of a checkpoint or a bundle under each variant. This CPU must run them all."""
    logits = {}
    for variant in VARIANTS:
        with patch.dict(os.environ, GORGON_ISA=variant), Engine(model, precision, speculation="off") as engine:
            assert engine._library.isa == variant
            logits[f"{name} {variant}"] = engine.logits(PROMPT)
    record_logits(release, logits)
