"""Each family's processor against transformers': the prompt's tokens, the pixels and the geometry."""

import functools
import io
import json
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from gorgon import GorgonError
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.text import text_sources
from gorgon.formats.images import IMAGE_SETTINGS_FILE
from gorgon.protocol.fitting import plain_prompt
from gorgon.runtime.images import processors
from gorgon.runtime.text.tokenizer import Tokenizer
from tests.support import phi3_vision, tiny, vision
from tests.support.vision import FAMILIES, picture

MODEL_TYPES = ["idefics3", "gemma3", "gemma4", "qwen3_5", "phi3_v"]
SIZES = [(1, 1), (2, 3), (36, 36), (61, 47), (31, 100), (301, 67), (199, 1), (640, 480), (1, 5000), (5000, 1)]


def reopened(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return Image.open(file)


def with_alpha(image):
    image.putalpha(picture(*image.size, seed=1).convert("L"))
    return image


MODES = {
    "RGBA": with_alpha,
    "LA": lambda image: with_alpha(image.convert("L")),
    "colour key": lambda image: reopened(image, transparency=image.getpixel((3, 4))),
    "palette": lambda image: image.quantize(16),
    "transparent palette": lambda image: reopened(image.quantize(16), "GIF", transparency=3),
    "palette with alphas": lambda image: reopened(with_alpha(image).quantize(16)),
    "grey": lambda image: image.convert("L"),
    "one bit": lambda image: image.convert("1"),
    "CMYK": lambda image: reopened(image.convert("CMYK"), "JPEG"),
    "16 bits": lambda image: reopened(Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 2)),
}


def save(folder, model_type, family=None):
    """Saves a checkpoint without weights."""
    family = family or FAMILIES[model_type]
    family.save(tiny.save(SimpleNamespace(save_pretrained=lambda folder: None), folder))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **family.config}))
    return folder


def load(folder, max_patches=4096):
    text = Checkpoint.open(folder, weights=False).text_folder
    manifest = SimpleNamespace(image_refusal=None, encoder=SimpleNamespace(rows=max_patches))
    tokenizer = Tokenizer(text)
    return processors.load_processor(SimpleNamespace(name="tiny", text=text, manifest=manifest), tokenizer), tokenizer


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda model_type: save(tmp_path_factory.mktemp(model_type), model_type))


def expected_patches(family, inputs, size):
    """Returns transformers' pixels as rows, in row-major order within each tile."""
    pixels = inputs["pixel_values"]
    if family.name == "Qwen3VL":  # it lists the patches window by window
        _, down, across = inputs["image_grid_thw"][0].tolist()
        return pixels.reshape(down // 2, across // 2, 2, 2, -1).transpose(1, 2).flatten(0, 3).numpy()
    if family.name == "Gemma4":
        return 2 * (pixels[inputs["image_position_ids"][..., 0] >= 0] - 0.5).numpy()
    tiles = pixels if family.name == "Gemma3" else pixels[0]
    return tiles.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(0, 2).numpy()


def check(folder, family, image, loaded=None):
    processor, tokenizer = loaded or load(folder)
    written = processor.placeholder if family.written else phi3_vision.numbered([image])
    inputs = family.inputs(folder, f"a {written} b", [image])
    layout = processor.layout(*image.size)
    tokens = tokenizer.encode_rendered(f"{processor.prompt_prefix}a {layout.text} b")
    assert tokens == inputs["input_ids"][0].tolist()
    passes = list(processor.passes(image))
    rows = np.concatenate([each.rows for each in passes])
    assert sorted(rows) == list(range(layout.rows)) == list(range(tokens.count(processor.row_token)))
    patches = np.concatenate([each.encoder.inputs["patches"][family.name == "Phi3V" :] for each in passes])
    expected = expected_patches(family, inputs, processor.settings.patch_size)
    # torch places its bicubic taps in float32.
    np.testing.assert_allclose(patches, expected, atol=1e-4 if family.name == "Phi3V" else 3e-6, strict=True)
    if layout.grid:
        assert [2 * rows for rows in layout.grid] == inputs["image_grid_thw"][0, 1:].tolist()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_size_gives_the_references_tokens_and_pixels(folders, model_type):
    loaded = load(folders(model_type))
    for size in SIZES:
        if model_type == "qwen3_5" and 5000 in size:  # transformers refuses these too
            with pytest.raises(GorgonError, match="too thin"):
                loaded[0].layout(*size)
        else:
            check(folders(model_type), FAMILIES[model_type], picture(*size), loaded)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_mode_gives_the_references_pixels(folders, model_type):
    loaded = load(folders(model_type))
    for convert in MODES.values():
        check(folders(model_type), FAMILIES[model_type], convert(picture(41, 33)), loaded)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("idefics3", {"do_image_splitting": False, "do_normalize": False, "resample": 3}),
        ("idefics3", {"do_resize": False, "rescale_factor": 0.01, "image_mean": 0.3}),
        ("idefics3", {"max_image_size": {"longest_edge": 29}}),  # which leaves some pixels over
        ("gemma3", {"do_pan_and_scan": None, "do_convert_rgb": None, "resample": 0}),
        ("gemma3", {"pan_and_scan_max_num_crops": 2, "pan_and_scan_min_ratio_to_activate": 1.4}),
        ("gemma4", {"do_normalize": False}),
        ("qwen3_5", {"size": None, "min_pixels": 4000, "max_pixels": 9000}),
    ],
)
def test_other_settings_give_the_references_pixels(tmp_path, model_type, changes):
    family = replace(FAMILIES[model_type], settings=FAMILIES[model_type].settings | changes)
    if "max_image_size" in changes:
        family = replace(family, options={"image_seq_len": 9})
    loaded = load(save(tmp_path, model_type, family))
    for size in [(61, 47), (45, 250)]:
        check(tmp_path, family, picture(*size), loaded)


def test_an_image_is_scaled_down_to_what_the_encoder_holds(folders):
    family = vision.QWEN3_5
    smaller = replace(family, settings=family.settings | {"size": {"shortest_edge": 200, "longest_edge": 100 * 3 * 3}})
    check(folders("qwen3_5"), smaller, picture(301, 67), load(folders("qwen3_5"), max_patches=100))


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("idefics3", {"max_image_size": {"longest_edge": 21}}, "scale_factor"),
        ("idefics3", {"max_image_size": {"longest_edge": 48}}, "longest_edge of max_image_size"),
        ("idefics3", {"size": 7}, "size"),
        ("gemma3", {"size": {"height": 48, "width": 48}}, "size"),
        ("gemma3", {"image_std": [1, 0, 1]}, "image_std"),
        ("gemma4", {"max_soft_tokens": 140}, "max_soft_tokens"),
        ("qwen3_5", {"do_resize": False}, "do_resize"),
        ("qwen3_5", {"resample": "cubic"}, "resample"),
        ("phi3_v", {"num_crops": 0}, "num_crops"),
    ],
)
def test_a_faulty_setting_refuses_images_but_not_text(tmp_path, model_type, changes, cause):
    family = replace(FAMILIES[model_type], settings=FAMILIES[model_type].settings | changes)
    refusal, tokenizer = load(save(tmp_path, model_type, family))
    assert cause in refusal and "; " in refusal
    assert tokenizer.decode(tokenizer.encode("text")) == "text"


def test_missing_parts_are_named(tmp_path, tiny_folder, folders, monkeypatch):
    assert "takes only text" in load(tiny_folder)[0]
    assert IMAGE_SETTINGS_FILE not in Checkpoint.open(tiny_folder).text_files()
    (save(tmp_path, "gemma3") / "preprocessor_config.json").unlink()
    assert "has no preprocessor_config.json" in load(tmp_path)[0]
    save(tmp_path, "qwen3_5", replace(vision.QWEN3_5, tokens={"image_token": "<other>"}))
    assert "no token <|image_pad|>" in load(tmp_path)[0]
    monkeypatch.setattr("gorgon.runtime.images.reading.find_spec", lambda name: None)
    assert "pip install pillow" in load(folders("gemma3"))[0]


def test_settings_of_a_later_version_are_refused(tmp_path):
    (tmp_path / IMAGE_SETTINGS_FILE).write_text('{"version": 2}')
    files = SimpleNamespace(text=tmp_path, manifest=SimpleNamespace(image_refusal=None))
    assert "upgrade Gorgon" in processors.load_processor(files, tokenizer=None)


def test_the_processors_files_are_downloaded():
    names = ["chat_template.json", "preprocessor_config.json", "processor_config.json", "tokenizer.json"]
    assert text_sources([*names, "video_preprocessor_config.json"]) == names


@pytest.mark.parametrize("model_type", ["idefics3", "gemma3"])
def test_only_smolvlms_template_without_images_gives_way_to_the_processors(tmp_path, model_type):
    template = (save(tmp_path, model_type) / "chat_template.jinja").read_text()
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": tiny.TEMPLATE}))
    assert load(tmp_path)[1].template_mentions(FAMILIES[model_type].written) == (model_type == "idefics3")


@pytest.mark.parametrize("model_type", ["idefics3", "gemma3", "gemma4", "qwen3_5"])
def test_a_tools_image_has_the_tokens_around_it_that_the_template_gives_a_users(folders, model_type):
    processor, tokenizer = load(folders(model_type))
    tokenizer.image_processor = processor
    content = ["[", {"type": "image", "image": picture(36, 36)}, "]"]
    call = {"id": "a", "function": {"name": "look", "arguments": {}}}
    chat = [
        {"role": "user", "content": content},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": content},
    ]
    from_user, from_tool = re.findall(r"\[.*?\]", plain_prompt(tokenizer, chat, False).text, re.DOTALL)
    assert from_user == from_tool


def test_gemma_3_needs_no_token_for_its_rows(tmp_path):
    tokens = vision.GEMMA3.tokens | {"image_token": "<pad>"}
    processor, tokenizer = load(save(tmp_path, "gemma3", replace(vision.GEMMA3, tokens=tokens)))
    layout = processor.layout(36, 36)
    assert tokenizer.encode_rendered(layout.text).count(processor.row_token) == layout.rows
