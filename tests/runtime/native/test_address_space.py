"""Under `ulimit -v` or `ulimit -d`, both runtimes reserve no more than they may."""

import subprocess
import sys

import pytest

from tests.runtime.native.support import make_bundle, run
from tests.support import tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits on mappings")

TWO_ENGINES = """
import sys
from gorgon import Engine
with Engine(sys.argv[1]) as first, Engine(sys.argv[1]) as second:
    for engine in (first, second):
        output = engine.generate([{"role": "user", "content": "Hello"}], max_tokens=8, temperature=0)
        print(engine.context_window_size, *output.token_ids)
"""
CONTEXT = 2**15


def limited(option, kilobytes, *command):
    return ["sh", "-c", f'ulimit {option} {kilobytes} && exec "$@"', "sh", *map(str, command)]


@pytest.fixture(scope="module")
def roomy_bundle(tmp_path_factory):
    """A full batch of full contexts would take 4 GB."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    model = tiny.make_model(num_hidden_layers=1, head_dim=64, max_position_embeddings=CONTEXT, **sizes)
    return make_bundle(tiny.save(model, tmp_path_factory.mktemp("model")), tmp_path_factory.mktemp("roomy"))


@pytest.fixture
def chat(installed, roomy_bundle):
    flags = ["-p", "Hello", "--token-ids", "--max-tokens", 8, "--temperature", 0, "--threads", 2]
    return [installed / "bin" / "gorgon-chat", roomy_bundle, *flags]


@pytest.mark.parametrize("option", ["-v", "-d"])
def test_the_embedded_runtime_answers_as_without_a_limit(chat, option):
    assert run(*limited(option, 500_000, *chat)).split() == run(*chat).split() != []


@pytest.mark.parametrize("option", ["-v", "-d"])
def test_python_leaves_room_for_a_second_engine(chat, roomy_bundle, option):
    lines = run(*limited(option, 3_000_000, sys.executable, "-c", TWO_ENGINES, roomy_bundle)).splitlines()
    assert [line.split() for line in lines] == [[str(CONTEXT), *run(*chat).split()]] * 2


def test_a_limit_that_is_too_low_is_named(chat):
    result = subprocess.run(limited("-v", 60_000, *chat, "--context-size", CONTEXT), capture_output=True, text=True)
    assert result.returncode == 1 and "ulimit -v" in result.stderr
