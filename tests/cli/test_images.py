import json

from tests.support.seeing import asking, encoded, part
from tests.support.terminal import assistant, on_terminal, run, user
from tests.support.vision import picture

FIRST, SECOND = (encoded(picture(60, 20, seed)) for seed in (1, 2))


def test_images_go_with_the_first_question_and_stay_in_the_chat(seeing_arguments, seen, tmp_path):
    (tmp_path / "a.png").write_bytes(FIRST)
    (tmp_path / "b.png").write_bytes(SECOND)
    images = ["--image", tmp_path / "a.png", "--image", tmp_path / "b.png"]
    result = run("chat", *seeing_arguments, *images, stdin="What?\nAnd?\n")
    history = asking(part(FIRST), part(SECOND), "What?")
    assert result.stdout.splitlines() == [seen(history), seen([*history, assistant(seen(history)), user("And?")])]


def test_an_image_is_attached_saved_and_loaded_at_a_terminal(seeing_arguments, seen, tmp_path):
    (tmp_path / "a photo.png").write_bytes(FIRST)
    (tmp_path / "at 9\u202fAM (2).png").write_bytes(SECOND)
    history = asking(part(FIRST), {"type": "text", "text": "What?"})
    with on_terminal("run", *seeing_arguments) as terminal:
        terminal.expect(">>>")
        assert "error: cannot read" in terminal.enter(f"/image {tmp_path}/missing.png")
        terminal.enter(f"/image '{tmp_path}/a photo.png'")
        assert terminal.enter("What?").splitlines()[0] == seen(history)
        history.append(assistant(seen(history)))
        terminal.enter(f"/save {tmp_path}/chat.json")
        assert json.loads((tmp_path / "chat.json").read_text())["messages"] == history
        assert "next question" in terminal.enter(f"/image {tmp_path}/at\\ 9\u202fAM\\ \\(2\\).png")
        terminal.enter("/reset")
        terminal.enter(f"/load {tmp_path}/chat.json")
        assert terminal.enter("And?").splitlines()[0] == seen([*history, user("And?")])


def test_refusals(model, tmp_path):
    (tmp_path / "a.png").write_bytes(FIRST)
    (tmp_path / "notes.png").write_text("no picture")
    for arguments, cause in (
        (["./nowhere", "--image", tmp_path / "notes.png"], "notes.png is damaged"),
        (["./nowhere", "--image", tmp_path / "a.png", "--raw"], "--raw"),
        ([*model, "--image", tmp_path / "a.png"], "takes only text"),
    ):
        result = run("run", *arguments, "What?")
        assert (result.returncode, result.stdout) == (1, "") and cause in result.stderr
