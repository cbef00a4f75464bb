"""Every family that sees images against transformers, from the pictures of a chat to its logits."""

import json
from dataclasses import replace

import pytest

from gorgon import GorgonError
from gorgon.compiler.importer import import_encoder
from gorgon.compiler.layers.weights import Store
from gorgon.compiler.models import build_model
from tests.support import vision
from tests.support.families.case import seeing_cases
from tests.support.families.cases_dense import GEMMA3_WITH_IMAGES, QWEN35
from tests.support.families.cases_gemma4 import GEMMA4
from tests.support.families.cases_phi3_v import PHI3_V
from tests.support.families.running import load
from tests.support.numerics import row_errors

# The larger Gemma 4 towers do not clamp, and in the smaller models an image's rows do not see each other.
OTHER_GEMMA4 = replace(
    GEMMA4,
    variant="plain",
    config={
        **GEMMA4.config,
        "text_config": {**GEMMA4.config["text_config"], "use_bidirectional_attention": None},
        "vision_config": {**GEMMA4.config["vision_config"], "use_clipped_linears": False, "standardize": False},
    },
)


@pytest.mark.parametrize(
    "case", [*seeing_cases(), pytest.param(OTHER_GEMMA4, marks=pytest.mark.slow)], ids=lambda case: case.name
)
def test_logits_with_images_match_transformers(case, saved):
    model, folder = saved(case)
    with load(folder) as engine:
        for content in (vision.ONE_IMAGE, vision.TWO_IMAGES):
            _, expected = vision.reference_logits(model, folder, content)
            assert row_errors(engine.logits(vision.chat(content)), expected).max() < 1e-3


def _within(key, **changes):
    return lambda config: config[key].update(changes)


@pytest.mark.parametrize(
    ("case", "change", "cause"),
    [
        (PHI3_V, _within("embd_layer", hd_transform_order="glb_sub"), "hd_transform_order"),
        (PHI3_V, _within("img_processor", layer_idx=-1), "layer_idx"),
        (QWEN35, _within("vision_config", patch_size=[3, 3]), "patch_size"),
        (GEMMA3_WITH_IMAGES, _within("vision_config", image_size=[36, 36]), "image_size"),
        (QWEN35, lambda config: config["text_config"]["rope_parameters"].update(mrope_section=[2]), "mrope_section"),
        (QWEN35, _within("vision_config", num_heads=2), "heads of size 18"),
        (GEMMA4, _within("vision_config", num_key_value_heads=0), "num_key_value_heads"),
        (GEMMA4, _within("vision_config", hidden_activation="tanh"), "tanh"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tower_refuses_options_by_name_and_leaves_the_text_model_alone(saved, case, change, cause):
    config = json.loads((saved(case)[1] / "config.json").read_text())
    change(config)
    decoder = build_model(config, Store("target", "f32"))
    with pytest.raises(GorgonError, match=cause):
        import_encoder(decoder.vision.tower(Store("vision", "f32")), "vision")
