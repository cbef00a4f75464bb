"""How answers are shown: Markdown, thoughts, draft colours, and text that tries to be more than text."""

import hashlib
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import Error, expect

from gorgon.runtime.results import SOURCES
from gorgon.server import page
from tests.server.page.tab import on_both_screens

CODE = "def f(x):\n\treturn x  # " + "a long comment " * 12 + "<b>"
DOCUMENT = f"""# Title

Some *light*, **heavy** and `<code>` text &amp; \\*stars\\* in setup.py.

0. zero
1. one
   - inner
     - innermost

2. two

> quoted

| left | right |
|:--|--:|
| {"wide" * 40} | 2 |

```python
{CODE}
```

---
Last
====
"""
TAGS = "all => all.map(node => node.localName)"
# Streams a text through a view, a piece to a frame. It returns the characters parsed, and whether the view then
# equalled one that got the text at once.
STREAM = """async ([text, piece, frameMs]) => {
  const {MarkdownView} = await import("./static/js/markdown.js");
  const {prototype} = (await import("./static/vendor/markdown-it.esm.min.mjs")).default;
  const parse = prototype.parse;
  let parsed = 0;
  prototype.parse = function (source, env) {
    parsed += source.length;
    return parse.call(this, source, env);
  };
  const streamed = document.createElement("div");
  const view = new MarkdownView(streamed);
  for (let frame = 1; frame * piece < text.length; frame++) view.grow(text.slice(0, frame * piece), frame * frameMs);
  view.grow(text, Infinity);
  prototype.parse = parse;
  const whole = document.createElement("div");
  new MarkdownView(whole).finish(text);
  return {parsed, isEqual: whole.isEqualNode(streamed)};
}"""


@on_both_screens
def test_markdown_is_rendered_and_wide_blocks_scroll_and_copy(tab, say):
    say(DOCUMENT)
    tab.ask("w" * 300)
    tags = tab.answers.locator(":not(div, .code *)").evaluate_all(TAGS)
    reference = MarkdownIt("commonmark").enable("table").parse(DOCUMENT)
    tokens = [token for block in reference for token in (block, *(block.children or ()))]
    assert tags == [t.tag for t in tokens if t.tag and t.nesting >= 0 and not t.hidden and t.type != "fence"]
    expect(tab.answers.locator("p").first).to_have_text("Some light, heavy and <code> text & *stars* in setup.py.")
    expect(tab.answers.locator("ol")).to_have_attribute("start", "0")
    expect(tab.answers.get_by_role("cell", name="2")).to_have_css("text-align", "right")

    for block in ("pre", ".table"):
        assert tab.answers.locator(block).evaluate("node => (node.scrollLeft = 50, node.scrollLeft)") == 50
    assert not tab.overflows_sideways()
    tab.button("Copy").click()
    expect(tab.button("Copied")).to_be_visible()
    assert tab.clipboard() == CODE
    tab.button("Copy answer").click()
    assert tab.clipboard() == DOCUMENT


def test_copy_works_without_the_clipboard_api_as_over_plain_http(tab, say):
    say("```\nplain\n```")
    tab.page.evaluate("delete Navigator.prototype.clipboard")
    tab.ask("Hi")
    tab.button("Copy").click()
    assert tab.clipboard() == "plain"


def test_half_a_fence_is_code_and_keeps_its_scroll_position_as_it_grows(visit, relay, say):
    start = f"Here:\n\n```python\n{CODE}"
    say(f"{start}\n# *more*\n```\nSee [this].\n\n[this]: {relay.url}")
    relay.let_through(len(start))
    tab = visit(relay.url)
    tab.send("Hi")
    code = tab.answers.locator("pre")
    expect(code).to_have_text(CODE)
    code.evaluate("node => node.scrollLeft = 50")
    relay.let_through()
    tab.wait_for_answers(1)
    expect(code).to_have_text(f"{CODE}\n# *more*")
    expect(code).to_have_js_property("scrollLeft", 50)
    expect(tab.answers.get_by_role("link", name="this")).to_have_attribute("href", relay.url)


def test_streaming_gives_the_same_nodes_as_the_whole_text(tab):
    for text in (DOCUMENT, DOCUMENT.replace("\n", "\r\n"), "a\n#b\n\n1. c\n\n2. d\n\n    e\n\nf\ng | h\n-|-\ni | j"):
        for piece in (1, 2, 7):
            assert tab.page.evaluate(STREAM, [text, piece, 1000])["isEqual"], (text, piece)


@pytest.mark.parametrize(("start", "unit"), [("", "Some *text*.\n\n"), ("```\n", "x = x + 1\n"), ("", "- an item\n")])
def test_the_work_for_a_long_answer_grows_in_step_with_its_length(tab, start, unit):
    short, long = (tab.page.evaluate(STREAM, [start + unit * count, 40, 16])["parsed"] for count in (400, 1600))
    assert long < 5 * short  # it would be 16 times as much, if each frame parsed all


@on_both_screens
def test_thoughts_are_folded_and_stay_as_the_reader_left_them(visit, relay, say):
    say("<think>Let me *see*.</think>Four.")
    relay.let_through(7)
    tab = visit(relay.url)
    tab.send("Two and two?")
    thoughts = tab.page.locator(".thoughts .markdown").first
    expect(thoughts).to_have_text("Let me")
    expect(thoughts).to_be_hidden()
    tab.page.get_by_text("Thinking…").click()
    relay.let_through()
    tab.wait_for_answers(1)
    expect(thoughts.locator("em")).to_be_visible()
    expect(tab.answers).to_have_text(["Four."])

    tab.ask("Sure?")
    assert tab.sent[-1]["messages"][1]["reasoning_content"] == "Let me *see*."
    expect(thoughts).to_be_visible()


@on_both_screens
def test_draft_colours_come_with_a_sentence_and_a_full_legend(visit, server):
    def force_text(route):
        route.continue_(post_data=route.request.post_data_json | {"response_format": {"type": "regex", "regex": text}})

    text = "# <b>again</b> and " * 3
    tab = visit(server.url)
    tab.page.route("**/chat/completions", force_text)
    tab.ask("Hi")
    expect(tab.status).to_contain_text("tokens/step")
    legend = tab.page.locator("#legend")
    expect(legend).to_be_hidden()

    tab.page.get_by_label("Colour drafts").check()
    expect(legend).to_contain_text("Coloured tokens were guessed ahead")
    expect(legend).to_be_in_viewport(ratio=1)
    colours = "all => all.map(node => [node.dataset.source, getComputedStyle(node).backgroundColor])"
    for scheme in ("light", "dark"):
        tab.page.emulate_media(color_scheme=scheme)
        key = dict(legend.locator("span").evaluate_all(colours))
        assert set(key) == set(SOURCES.values()) and len(set(key.values())) == len(key)
        used = dict(tab.page.locator(".tokens span").evaluate_all(colours))
        assert used.items() <= key.items() and set(used) != {"target"}

    tab.ask("More")  # this one is coloured as it arrives
    assert tab.page.locator(".tokens:visible").all_text_contents() == [text, text]
    assert not tab.overflows_sideways()


@on_both_screens
def test_hostile_text_becomes_no_markup_script_or_request(context, visit, scripted, relay, say):
    bait = relay.url  # another origin, which counts even a bare connection
    hostile = "\n\n".join([
        f"<img src={bait} onerror=alert(1)><script>alert(1)</script><iframe src={bait}></iframe>",
        f"<link rel=prefetch href={bait}><meta http-equiv=refresh content='0;url={bait}'><base href={bait}>",
        f"<style>*{{background:url({bait})}}</style><svg onload=alert(1)>",
        f"![a]({bait}a.png) ![b](/health) ![c](data:image/png;base64,AAAA) [![d]({bait})]({bait}) ![e][ref]",
        "[f](javascript:alert(1)) [g](JaVa&#x53;cript:alert(1)) <javascript:alert(1)> [h](data:text/html,x)",
        f"[i](/metrics) [j]({bait.removeprefix('http:')}) [k](#chat) [l]({bait} '\" onmouseover=\"alert(1)') {bait}",
        f"[ref]: {bait}ref.png",
        '```"><img src=x onerror=alert(1)>\n</code></pre><script>alert(1)</script>\n```',
        "| <img src=x> |\n|---|\n| &lt;script&gt; |",
    ])  # fmt: skip
    say(f"<think>{hostile}</think>{hostile}")
    fetched, dialogs = [], []
    context.on("request", lambda request: fetched.append(request.url.removeprefix(scripted.url)))
    context.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
    tab = visit(scripted.url)
    tab.ask(hostile)
    expect(tab.status).to_contain_text("tokens/step")
    tab.wait_until_saved()
    tab.reload()
    tab.page.get_by_text("Thoughts").click()
    expect(tab.answers).to_contain_text("<script>alert(1)</script>")
    tab.answers.get_by_role("link", name="l", exact=True).hover()
    tab.page.get_by_label("Colour drafts").check()

    nodes = tab.page.locator("#messages *")
    frame = {"article", "details", "summary", "div", "span", "header", "footer", "button"}
    markdown = {"p", "a", "pre", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(nodes.evaluate_all(TAGS)) == frame | markdown
    attributes = nodes.evaluate_all("all => all.flatMap(node => node.getAttributeNames())")
    assert not [name for name in attributes if name.startswith("on") or name in ("src", "style", "id")]
    links = tab.page.locator("#messages a").evaluate_all("all => all.map(link => [link.href, link.rel])")
    assert all(address.startswith(bait) and "noreferrer" in relation for address, relation in links)
    assert {path for path in fetched if not path.startswith("/static/")} == {"/", "/v1/models", "/v1/chat/completions"}
    assert dialogs == [] and relay.connections == 0


def test_nesting_without_end_does_not_crash_the_tab(tab):
    for text in ("*" * 20_000 + "a" + "*" * 20_000, ">" * 20_000, "[" * 20_000, "- " * 20_000):
        assert tab.page.evaluate(STREAM, [text, len(text), 16])["isEqual"]


def test_the_policy_stops_markup_even_from_the_pages_own_script(browser, scripted):
    with browser.new_page() as unchecked:
        response = unchecked.goto(scripted.url)
        assert "default-src 'none'" in response.headers["content-security-policy"]
        with pytest.raises(Error, match="TrustedHTML"):
            unchecked.evaluate("document.body.innerHTML = '<b>'")


def test_the_parser_is_the_recorded_release():
    vendor = Path(page.__file__).parent / "static/vendor"
    digest = hashlib.sha256((vendor / "markdown-it.esm.min.mjs").read_bytes()).hexdigest()
    assert digest in (vendor / "README.md").read_text()
