import base64
import io

from PIL import Image
from playwright.sync_api import expect

from tests.server.page.tab import on_both_screens
from tests.support.seeing import as_url, asking, encoded, part
from tests.support.server import user
from tests.support.vision import picture

FIRST, SECOND = (encoded(picture(60, 20, seed)) for seed in (1, 2))


def attach(tab, *contents):
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Attach images").click()
    chooser.value.set_files([{"name": "a.png", "mimeType": "image/png", "buffer": content} for content in contents])


@on_both_screens
def test_an_image_is_sent_shown_kept_and_exported(visit, seeing_server, seen):
    tab = visit(seeing_server.url)
    attach(tab, SECOND, FIRST)
    expect(tab.button("Remove this image")).to_have_count(2)
    tab.button("Remove this image").first.click()
    assert not tab.overflows_sideways()
    tab.ask("What?")
    history = asking(part(FIRST), "What?")
    expect(tab.answers).to_have_text([seen(history)])
    expect(tab.button("Remove this image")).to_have_count(0)

    tab.wait_until_saved()
    tab.reload()
    expect(tab.questions.get_by_role("img")).to_have_js_property("naturalWidth", 60)
    tab.ask("And?")
    history.append({"role": "assistant", "content": seen(history)})
    expect(tab.answers.last).to_have_text(seen([*history, *user("And?")]))
    assert as_url(FIRST) in tab.download(lambda: tab.act_on("What?", "Export"))


def test_a_large_photo_is_sent_upright_and_smaller(visit, seeing_server):
    exif = Image.Exif()
    exif[0x0112] = 6
    tab = visit(seeing_server.url)
    attach(tab, encoded(picture(3000, 1500), "JPEG", exif=exif, quality=95))
    expect(tab.button("Remove this image")).to_have_count(1)
    tab.ask("")
    url = tab.last_sent[0][0]["image_url"]["url"]
    assert Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size == (1024, 2048)


def test_a_refused_question_keeps_its_images_and_a_bad_file_is_named(visit, seeing_server):
    tab = visit(seeing_server.url)
    attach(tab, b"no picture", FIRST)
    expect(tab.notice).to_contain_text("a.png is no image")
    expect(tab.button("Remove this image")).to_have_count(1)
    tab.send("x" * 600)
    expect(tab.notice).to_contain_text("too long, even by itself")
    expect(tab.button("Remove this image")).to_have_count(1)


def test_a_pasted_image_is_attached_unless_the_model_takes_only_text(visit, seeing_server, tab):
    paste = """(box, bytes) => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "a.png", {type: "image/png"}));
        box.dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
    }"""
    tab.box.evaluate(paste, list(FIRST))
    expect(tab.notice).to_contain_text("reads only text")
    expect(tab.button("Attach images")).to_be_hidden()
    seeing = visit(seeing_server.url)
    seeing.box.evaluate(paste, list(FIRST))
    expect(seeing.button("Remove this image")).to_have_count(1)
