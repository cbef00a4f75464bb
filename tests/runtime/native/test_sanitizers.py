"""The runtime under AddressSanitizer and UndefinedBehaviorSanitizer, and its parsers under libFuzzer."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save

from tests.runtime.native.support import DAMAGES, FUZZ_OPTIONS, PROGRAMS, SOURCES, build, run

pytestmark = pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")

FLAGS = ["-g1", "-fsanitize=address,undefined,fuzzer-no-link", "-fno-sanitize-recover=all"]
REQUESTS = [
    {"prompt": ["a\u00e9\U0001f600", [7, 8]], "n": 2, "max_tokens": 2, "seed": -1, "stop": ["b", "cd"], "top_k": 3},
    {"prompt": "a", "stream": True, "logit_bias": {"70": -1.5e3}, "temperature": 0.5, "top_p": 1, "ignore_eos": True},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], "max_completion_tokens": 1},
    {"messages": [{"role": "developer", "content": "\n"}], "stream": True, "stream_options": {"include_usage": True}},
    {"prompt": [5], "response_format": {"type": "text"}, "tools": [], "modalities": ["text"], "n_predict": 1},
    {"prompt": "a", "logprobs": 20, "max_tokens": 3, "stop": "a"},
    {"messages": [{"role": "user"}], "logprobs": True, "top_logprobs": 2, "stream": True},
]


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    settings = {"CMAKE_C_COMPILER": "clang", "CMAKE_BUILD_TYPE": "None", "CMAKE_C_FLAGS": " ".join(FLAGS)}
    folder = build(SOURCES, tmp_path_factory.mktemp("sanitized"), GORGON_SHARED="OFF", **settings)
    for name, extra in [("exercise", []), ("fuzz", ["-fsanitize=fuzzer"])]:
        inputs = [PROGRAMS / f"{name}.c", folder / "libgorgon.a", f"-I{SOURCES}", f"-I{SOURCES / 'include'}"]
        run("clang", *FLAGS, *extra, *inputs, "-o", folder / name)
    return folder


def test_threads_that_answer_and_cancel_are_clean(sanitized, bundle, drafting_bundle):
    answered, cancelled = map(int, run(sanitized / "exercise", bundle, drafting_bundle).split())
    assert answered >= 48
    assert cancelled > 0


def test_a_chat_is_clean(sanitized, drafting_bundle):
    lines = b"a\n" + b"b" * 600 + b"\n\xff\n\0\nc\n/reset\nd\n/stats\n"
    answers = run(sanitized / "gorgon-chat", drafting_bundle, "--token-ids", "--max-tokens", 9, input=lines)
    assert answers.count("\n") == 3


def test_refusing_a_bundle_is_clean(sanitized, drafting_bundle, tmp_path):
    for path in drafting_bundle.iterdir():
        folder = shutil.copytree(drafting_bundle, tmp_path / path.name)
        DAMAGES["cut"](folder / path.name, path.read_bytes())
        result = subprocess.run([sanitized / "gorgon-chat", folder], capture_output=True, text=True, check=False)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr


def seeds(target, bundle):
    if target == "request":
        return [json.dumps(request).encode() for request in REQUESTS]
    if target == "weights":
        return [
            save({"a": np.zeros((2, 3), np.float32), "b": np.zeros(0, np.int8), "c": np.zeros(1, "f2")}, {"k": "v"})
        ]
    fields = json.loads((bundle / "manifest.json").read_text())
    pooled = [{"name": role, "role": role, "dtype": "float16", "shape": [9]} for role in ("window_pages", "recurrent")]
    fields["tensors"] = [tensor for tensor in fields["tensors"] if tensor["role"] != "weight"] + pooled
    fields["limits"]["window"] = 9
    return [json.dumps({**fields, "recipes": []}, separators=(",", ":")).encode()]


@pytest.mark.parametrize("target", ["manifest", "weights", "request"])
@pytest.mark.parametrize("seconds", [2, pytest.param(120, marks=pytest.mark.slow)])
def test_fuzzing_finds_no_fault(sanitized, drafting_bundle, tmp_path, target, seconds):
    for index, seed in enumerate(seeds(target, drafting_bundle)):
        (tmp_path / f"seed-{index}").write_bytes(seed)
    environment = {**os.environ, "FUZZ_TARGET": target, "FUZZ_BUNDLE": str(drafting_bundle)}
    run(sanitized / "fuzz", ".", *FUZZ_OPTIONS, f"-max_total_time={seconds}", cwd=tmp_path, env=environment)
    assert any(not path.name.startswith("seed") for path in tmp_path.iterdir())  # it reached new code
