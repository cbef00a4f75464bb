"""The SigLIP towers and their connectors against transformers."""

import numpy as np
import pytest

from tests.support.families.cases_dense import GEMMA3_WITH_IMAGES
from tests.support.families.cases_siglip import IDEFICS3, SMOLVLM
from tests.support.families.running import load
from tests.support.families.siglip import reference_rows, tile_pass
from tests.support.numerics import normal, row_errors


@pytest.mark.parametrize("case", [IDEFICS3, SMOLVLM, GEMMA3_WITH_IMAGES], ids=lambda case: case.name)
def test_a_tower_matches_transformers(case, saved):
    model, folder = saved(case)
    size = model.config.vision_config.image_size
    pixels = normal(np.random.default_rng(0), 3, size, size)
    expected = reference_rows(model, pixels)
    with load(folder) as engine:
        rows = engine.internals.library.encode(tile_pass(model.config, pixels, len(expected)))
    assert row_errors(rows, expected).max() < 1e-4
