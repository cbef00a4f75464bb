"""Every projector, through llama.cpp's own converter, against transformers."""

from dataclasses import replace

import numpy as np
import pytest

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.gguf.towers import TOWERS
from tests.checkpoints.gguf import cases
from tests.support import vision
from tests.support.families.cases_dense import rename_tensors
from tests.support.families.running import load
from tests.support.gguf_converter import convert
from tests.support.numerics import row_errors

pytestmark = pytest.mark.slow


def recorded(case, family, settings, rename=None, config=None, **tower):
    """Returns a case and its processor, with the values that a projector implies in place of those that it drops."""
    family = replace(family, settings=family.settings | settings)

    def rewrite(folder):
        if case.rewrite is cases.add_mtp:
            case.rewrite(folder)
        family.save(folder)
        if rename:
            rename_tensors(folder, lambda name: name.replace(*rename))

    changes = {"vision_config": case.config["vision_config"] | tower, **(config or {})}
    return replace(case, config=case.config | changes, variant="projector", rewrite=rewrite), family


_GEMMA4 = {"pooling_kernel_size": 3, "rms_norm_eps": 1e-6}
_ROWS = {"vision_soft_tokens_per_image": 280}
PROJECTORS = {
    "idefics3": recorded(cases.IDEFICS3, vision.IDEFICS3, {}),
    "gemma3": recorded(
        cases.GEMMA3_WITH_IMAGES,
        vision.GEMMA3,
        {"do_pan_and_scan": False, "image_seq_length": 16},
        rename=("vision_tower.", "vision_tower.vision_model."),
        vision_use_head=False,
    ),
    "gemma4v": recorded(
        cases.case("gemma4", **cases.GEMMA4_WITH_IMAGES.config["text_config"] | {"use_bidirectional_attention": None}),
        vision.GEMMA4,
        {"pooling_kernel_size": 3, "max_soft_tokens": 280},
        config=_ROWS,
        **_GEMMA4,
        position_embedding_size=840,
        rope_parameters={"rope_theta": 100.0},
    ),
    "gemma4uv": recorded(
        cases.GEMMA4_UNIFIED,
        vision.GEMMA4_UNIFIED,
        {"patch_size": 9, "max_soft_tokens": 280},
        config={**_ROWS, "audio_config": {"audio_embed_dim": 8}},
        **_GEMMA4,
        mm_posemb_size=280,
    ),
    "qwen3vl_merger": recorded(
        cases.QWEN35,
        vision.QWEN3_5,
        {"size": {"shortest_edge": 64 * 6 * 6, "longest_edge": 16384 * 6 * 6}},
        rope_parameters={"rope_theta": 10000.0},
    ),
}


@pytest.fixture(scope="module")
def files(llama_cpp, saved, tmp_path_factory):
    """The text models' GGUFs, each with its projector beside it."""
    paths = {kind: tmp_path_factory.mktemp(kind) / "model.gguf" for kind in PROJECTORS}
    jobs = []
    for kind, (case, _) in PROJECTORS.items():
        source = [saved(case)[1], "--outtype", "f32", "--outfile"]
        jobs += [[*source, paths[kind]], [*source, paths[kind].with_name("mmproj-model.gguf"), "--mmproj"]]
    convert(llama_cpp.source, jobs)
    return paths


@pytest.mark.parametrize("kind", TOWERS)
def test_the_tensors_are_the_checkpoints(kind, saved, files):
    original = Checkpoint.open(saved(PROJECTORS[kind][0])[1])
    names = {name.removeprefix("model.").replace("tower.vision_model.", "tower."): name for name in original.shapes}
    tower = Checkpoint.open(files[kind]).vision_checkpoint()
    assert tower.tower.kind == kind
    for name in tower.shapes:
        expected = original.read(names[name.removeprefix("model.")])
        # The converter stores Gemma 3's projection as float16 in any file.
        np.testing.assert_allclose(tower.read(name), expected, atol=1e-3, strict=True, err_msg=name)


@pytest.mark.parametrize("kind", TOWERS)
def test_logits_with_an_image_match_transformers(kind, saved, files):
    case, family = PROJECTORS[kind]
    _, expected = vision.reference_logits(*saved(case), vision.ONE_IMAGE, family)
    with load(files[kind]) as engine:
        assert row_errors(engine.logits(vision.chat(vision.ONE_IMAGE)), expected).max() < 5e-3
