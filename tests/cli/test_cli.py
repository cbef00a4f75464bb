"""The `gorgon` command, as a real process."""

import json
import re
import shutil
import signal
import subprocess
from functools import partial

import pytest

from gorgon.evaluation.prompts import read_prompts
from gorgon.evaluation.speed import compare
from gorgon.runtime.text.tokenizer import Tokenizer
from tests.support.terminal import GORGON, run, user

SPEED = r"[\d.]+ tokens/s, [\d.]+ tokens/step"


@pytest.fixture
def chat(tiny_folder, letters):
    return ["chat", str(tiny_folder), "--quantization", "f32", "--logit-bias", json.dumps(letters)]


def test_one_answer(chat, plain, letters):
    result = run(*chat, "-p", "Hi", "--max-tokens", 20, "--temperature", 0.8, "--seed", 3, "--max-memory", "1.5GiB")
    expected = plain.generate([user("Hi")], max_tokens=20, temperature=0.8, seed=3, logit_bias=letters)
    assert (result.returncode, result.stdout) == (0, expected.text + "\n")
    assert re.fullmatch(SPEED, result.stderr.splitlines()[-1])
    drafting = r"Drafting with lookup and the learned drafter: \d+% fewer passes of the model, and an estimated [\d.]+x"
    assert re.match(drafting, result.stderr.splitlines()[-2])


def test_history_reset_stats_and_a_prompt_too_long(chat, plain, letters):
    result = run(*chat, "--max-tokens", 20, stdin=f"one\n{'x' * 600}\ntwo\n/stats\n/reset\ntwo\n")

    def answer(*messages):
        return plain.generate(list(messages), max_tokens=20, logit_bias=letters).text

    first = answer(user("one"))
    second = answer(user("one"), {"role": "assistant", "content": first}, user("two"))
    assert result.stdout.splitlines() == [first, second, answer(user("two"))]
    assert second != answer(user("two"))
    assert re.search(f"(?s)error: the prompt has \\d+ tokens and the context holds 512.*\n{SPEED}", result.stderr)


def test_ctrl_c_stops_only_the_answer(real_model):
    command = [*GORGON, "chat", real_model, "--ignore-eos", "--speculation", "off"]
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits it as ignored
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, bufsize=0, preexec_fn=listen) as process:
        process.stdin.write(b"Tell a story.\n")
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(b"/stats\n", timeout=60)
    assert process.returncode == 0
    assert int(re.search(rb"; (\d+) tokens after", errors)[1]) < 4000


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["chat", "./nowhere", "-p", "Hi"], "nowhere"),
        (["chat", "~nobody-here/model", "-p", "Hi"], "nobody-here"),
        (["chat", "{model}", "-p", "x" * 600, "--quantization", "f32"], "the context holds 512"),
        (["chat", "{model}", "--top-p", "2", "--quantization", "f32"], "top_p is 2"),
        (["compile", "{model}", "-o", "{out}", "--target", "z80"], "no target 'z80'"),
        (["bench", "{model}", "--prompts", "{out}"], "out"),
    ],
)
def test_failures_are_one_line(plain, tiny_folder, tmp_path, arguments, cause):
    result = run(*(argument.format(model=tiny_folder, out=tmp_path / "out") for argument in arguments))
    [line] = [line for line in result.stderr.splitlines() if not line.endswith("...")]
    assert result.returncode == 1
    assert line.startswith("error: ")
    assert cause in line


def test_compile_check_and_cache(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GORGON_HOME", str(tmp_path / "home"))
    assert run("compile", tiny_folder, "-o", tmp_path / "bundle", "--target", "portable").returncode == 0
    assert re.search(SPEED, run("chat", tmp_path / "bundle", "-p", "Hi", "--max-tokens", 5).stderr)
    report = run("check", tiny_folder, "--quantization", "f32", "--tokens", 80, "--dump", tmp_path / "dump").stdout
    assert float(re.search(r"relative L2 +(\S+)", report)[1]) < 1e-4
    assert sorted(path.stem for path in (tmp_path / "dump").iterdir()) == ["gorgon", "tokens", "transformers"]
    assert re.search(r"library .*\(f32, ", run("cache", "list").stdout)
    assert run("cache", "clear").returncode == 0
    assert run("cache", "list").stdout.startswith("0 entries")


def test_bench_takes_a_model_without_a_chat_template(plain, tiny_folder, tmp_path, monkeypatch):
    shutil.copy(tiny_folder / "tokenizer.json", tmp_path)
    monkeypatch.setattr(plain, "tokenizer", Tokenizer(tmp_path))
    [report] = compare(plain, [plain], read_prompts(None), {"max_tokens": 4, "ignore_eos": True})
    assert report["(all)"]["identical_answers"] == 4


@pytest.mark.parametrize(("name", "text"), [("a.TXT", '{"prompt": "Hi"}'), ("a.jsonl", "Hi"), ("a", "Hi")])
def test_a_prompt_files_name_outranks_its_first_line(tmp_path, name, text):
    (tmp_path / name).write_text('{"prompt": "Hi"}')
    assert [prompt.text for prompt in read_prompts(tmp_path / name)] == [text]


def test_bench_reports_each_category(chat, tmp_path):
    records = [
        {"category": "a", "turns": ["One", "Unused"]},
        {"category": "b", "prompt": "Twö"},
        {"category": "a", "messages": [user("3")]},
    ]
    (tmp_path / "p.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, records)), encoding="utf-8")
    flags = ["--prompts", tmp_path / "p.jsonl", "--json", tmp_path / "out.json", "--speculation", "lookup"]
    assert "Decode time by stage" in run("bench", *chat[1:], *flags).stdout
    report = json.loads((tmp_path / "out.json").read_text())
    assert [report[name]["identical_answers"] for name in ("a", "b", "(all)")] == [2, 1, 3]
    total = report["(all)"]
    assert total["tokens_per_step"] == pytest.approx(1 / total["tokens_by_source"]["target"])
    assert 0 < sum(total["steps_reaching_depth"]) <= total["tokens_per_step"] - 1 + 1e-9
    assert [phase.split()[0] for phase in total["kernels"]] == ["prefill", "plain", "speculative"]
    assert set(total["time_by_stage"]) == {"draft", "verify", "accept", "commit", "host"}
