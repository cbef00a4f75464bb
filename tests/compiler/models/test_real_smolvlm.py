"""HuggingFaceTB/SmolVLM-256M-Instruct, on pictures that the test draws."""

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from gorgon import Engine
from gorgon.checkpoints.hub import locate
from gorgon.evaluation.agreement import Agreement
from tests.support.seeing import asking, encoded, part

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "What colour is the circle?"}


def circle(colour):
    """A banner, which takes only five tiles."""
    image = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(image).circle((400, 100), 90, fill=colour)
    return image


@pytest.fixture(scope="module")
def engine():
    with Engine(MODEL) as engine:
        yield engine


def test_logits_on_a_picture_match_transformers(engine):
    processor = AutoProcessor.from_pretrained(locate(MODEL), backend="pil")
    text = processor.apply_chat_template(asking({"type": "image"}, QUESTION), add_generation_prompt=True)
    inputs = processor(text=text, images=[circle("red")], return_tensors="pt")
    with torch.no_grad():
        model = AutoModelForImageTextToText.from_pretrained(locate(MODEL), dtype=torch.float32)
        reference = model(**inputs).logits[0].numpy()
    chat = asking(part(encoded(circle("red"))), QUESTION)
    with Engine(MODEL, "f32", "off") as f32:
        exact = Agreement.between(f32.logits(chat), reference)
    words = slice(-10, None)  # nothing is ever sampled at an image's rows
    usual = Agreement.between(engine.logits(chat)[words], reference[words])
    assert exact.relative_l2 < 1e-3
    assert usual.mean_kl < 0.02


def test_it_tells_two_pictures_apart_behind_the_same_words(engine):
    outputs = [
        engine.generate(asking(part(encoded(circle(colour))), QUESTION), temperature=0, max_tokens=20)
        for colour in ("green", "blue", "green")
    ]
    assert "green" in outputs[0].text.lower() and "blue" in outputs[1].text.lower()
    assert outputs[2].token_ids == outputs[0].token_ids
    assert outputs[1].cached_tokens == 0 and outputs[2].cached_tokens > outputs[2].prompt_tokens - 65
