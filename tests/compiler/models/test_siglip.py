"""The SigLIP towers and their connectors against transformers."""

import pytest

from tests.support.families.cases_dense import GEMMA3_WITH_IMAGES
from tests.support.families.cases_siglip import IDEFICS3, SMOLVLM
from tests.support.families.running import load
from tests.support.families.siglip import encodes_as


@pytest.mark.parametrize("case", [IDEFICS3, SMOLVLM, GEMMA3_WITH_IMAGES], ids=lambda case: case.name)
def test_a_tower_matches_transformers(case, saved):
    model, folder = saved(case)
    with load(folder) as engine:
        assert encodes_as(engine, model)
