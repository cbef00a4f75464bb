"""Where a chat's images end up in its prompt."""

import copy
import subprocess
import sys

import pytest

from gorgon import GorgonError
from gorgon.errors import PromptTooLong
from gorgon.protocol.fitting import plain_prompt
from gorgon.runtime.images.reading import read_image
from gorgon.runtime.text import chat_images
from gorgon.runtime.text.tokenizer import Tokenizer
from tests.support.seeing import asking, encoded, part
from tests.support.vision import picture

WIDE, TALL, SQUARE = (encoded(picture(*size)) for size in ((60, 20), (20, 60), (50, 50)))
ONE_CALL_A_TURN = (
    "{% for m in messages %}{{ raise_exception('one call') if (m.tool_calls or []) | length > 1 }}<s>{{ m.role }}: "
    "{{ m.content + '' }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}</s>{% endfor %}"
)


@pytest.fixture
def with_template(seeing, seeing_folder, tmp_path):
    def make(template):
        for path in seeing_folder.glob("*.json"):
            (tmp_path / path.name).write_bytes(path.read_bytes())
        (tmp_path / "chat_template.jinja").write_text(template)
        tokenizer = Tokenizer(tmp_path)
        tokenizer.image_processor = seeing.tokenizer.image_processor
        return tokenizer

    return make


def digests(tokenizer, chat):
    return [image.digest for image in plain_prompt(tokenizer, chat, False).images]


def test_images_keep_their_places_when_fitting_sorts_a_rounds_results(with_template):
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "ab"]
    chat = [
        *asking("Compare", part(SQUARE)),
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": ["second", part(TALL)]},
        {"role": "tool", "tool_call_id": "a", "content": [part(WIDE)]},
    ]
    given = copy.deepcopy(chat)
    expected = [read_image(content, "it").digest for content in (SQUARE, WIDE, TALL)]
    assert digests(with_template(ONE_CALL_A_TURN), chat) == expected
    assert chat == given


def test_a_template_without_parts_gives_the_same_prompt(seeing, with_template):
    plain = with_template("{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant: ")
    chat = asking("a", "b", part(WIDE), part(TALL), "c")
    assert plain_prompt(plain, chat, False).tokens == plain_prompt(seeing.tokenizer, chat, False).tokens


def test_a_template_that_drops_an_image_is_named(with_template):
    first_only = with_template(
        "{% for p in messages[0].content %}{{ p if p is string else p.text or '<image>' }}{% endfor %}"
        "{% for m in messages[1:] %}{{ m.content if m.content is string }}{% endfor %}"
    )
    with pytest.raises(GorgonError, match="drops or repeats an image"):
        digests(first_only, [*asking(part(WIDE)), {"role": "assistant", "content": "Yes"}, *asking(part(TALL))])


def test_the_placeholder_in_a_users_text_is_text(seeing):
    [alone] = plain_prompt(seeing.tokenizer, asking(part(WIDE)), False).images
    [image] = plain_prompt(seeing.tokenizer, asking("<image>", part(WIDE)), False).images
    assert image.positions.tolist() == (alone.positions + len("<image>")).tolist()


def test_python_also_takes_bytes_paths_and_pillow_images(seen, tmp_path):
    (tmp_path / "wide.png").write_bytes(WIDE)
    sources = (WIDE, tmp_path / "wide.png", picture(60, 20))
    answers = {seen(asking({"type": "image", "image": source}, "What?")) for source in sources}
    assert answers == {seen(asking(part(WIDE), "What?"))} != {seen(asking(part(TALL), "What?"))}


def test_limits_and_misplaced_images_are_refused_by_name(seeing, plain, monkeypatch):
    with pytest.raises(GorgonError, match="takes only text"):
        plain.generate(asking(part(WIDE)))
    assert seeing.sees_images and not plain.sees_images
    with pytest.raises(GorgonError, match=r"messages\[0\] has an image; give images in the user's"):
        seeing.generate([{"role": "system", "content": [part(WIDE)]}, *asking("Hi")])
    with pytest.raises(GorgonError, match="over 64 images"):
        seeing.generate(asking(*[part(WIDE)] * 65))
    with pytest.raises(PromptTooLong):
        seeing.generate(asking(*[part(WIDE)] * 64))
    with pytest.raises(GorgonError, match=r"image 2, in messages\[0\], is damaged"):
        seeing.generate(asking(part(WIDE), part(encoded(picture(90, 90), "JPEG")[:-900])))
    monkeypatch.setattr(chat_images, "MAX_TOTAL_PIXELS", 2000)
    with pytest.raises(GorgonError, match="2,000 pixels in all"):
        seeing.generate(asking(part(WIDE), part(TALL)))


def test_text_imports_no_pillow_and_an_image_no_torch(seeing, seeing_folder, seen, tmp_path):
    seen(asking(part(WIDE)))  # so that the process finds the vision weights converted
    (tmp_path / "wide.png").write_bytes(WIDE)
    script = f"""
import pathlib, sys, gorgon
with gorgon.Engine({str(seeing_folder)!r}, "f32", "off", context_window_size=512) as engine:
    engine.generate([{{"role": "user", "content": "Hi"}}], max_tokens=1)
    assert "PIL.Image" not in sys.modules
    image = {{"type": "image", "image": pathlib.Path({str(tmp_path / "wide.png")!r})}}
    engine.generate([{{"role": "user", "content": [image]}}], max_tokens=1)
    assert "PIL.Image" in sys.modules and not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
