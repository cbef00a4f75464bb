"""`gorgon package` takes each release's config, and its runtime serves that release's C programs and bundles."""

import json

import pytest

from gorgon import Engine
from tests.release.answers import GREEDY, TEXT, answers, recorded_answers
from tests.release.support import gorgon, read_json, run, runnable_variants, x86_64_linux

pytestmark = x86_64_linux

DRAFTERS = ["eagle3", "model"]
# With the released header the program checks today's binary interface, and with today's header the source interface.
BUILDS = [("released", "libgorgon.so"), ("released", "libgorgon.a"), ("current", "libgorgon.so")]


@pytest.fixture(scope="module")
def dist(release, tmp_path_factory):
    """The config names the release's libraries, so only the runtime is compiled."""
    folder = tmp_path_factory.mktemp("package") / "dist"
    gorgon("package", "--package-config", release / "mlc-package-config.json", "-o", folder)
    return folder


@pytest.fixture(scope="module", params=BUILDS, ids="-".join)
def client(request, release, dist, tmp_path_factory):
    """Runs the release's C program, linked with today's library, and returns its lines by their first words."""
    header, library = request.param
    include = release / "c" if header == "released" else dist / "include"
    program = tmp_path_factory.mktemp("client") / "client"
    sources = [f"-I{include}", release / "c" / "client.c"]
    libraries = [dist / "lib" / library, f"-Wl,-rpath,{dist / 'lib'}", "-lm", "-ldl", "-pthread"]
    run("cc", "-std=c11", "-Wall", "-Wextra", "-Werror", *sources, *libraries, "-o", program)

    def lines(bundle):
        return dict(line.split(" ", 1) for line in run(program, bundle, TEXT).splitlines())

    return lines


def test_the_package_holds_the_recorded_files_and_app_config(release, dist):
    recorded = read_json(release / "package.json")
    assert [pattern for pattern in recorded["files"] if not any(dist.glob(pattern))] == []
    entries = read_json(dist / "bundle" / "mlc-app-config.json")["model_list"]
    for entry, recorded_entry in zip(entries, recorded["model_list"], strict=True):
        assert recorded_entry.items() <= entry.items()


@pytest.mark.parametrize(("place", "name"), [("bundle", "eagle3"), ("upload", "qwen2_moe")])
def test_the_packaged_models_give_the_recorded_tokens(release, dist, place, name):
    with Engine(dist / place / name) as engine:
        assert answers(engine) == recorded_answers(release, name)


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_c_program_runs_a_bundle_and_it_speculates_by_default(release, client, name):
    printed = client(release / "bundles" / name)
    recorded = recorded_answers(release, name)
    assert printed["isa"] == runnable_variants()[0]
    assert printed["drafter"] == name
    assert printed["sampled"] == recorded["sampled"]
    for setting in ("default", "off", "lookup", "drafter"):
        assert printed[f"{setting}_tokens"] == recorded["greedy"]
    assert json.loads(printed["response"])["choices"][0]["text"] == printed["text"]

    # The C API does not say who foresaw a token, but only the drafter can do better than lookup on every step.
    assert int(printed["off_steps"]) == GREEDY["max_tokens"] - 1
    assert int(printed["default_steps"]) < int(printed["lookup_steps"])
    assert int(printed["drafter_steps"]) < int(printed["lookup_steps"])


@pytest.mark.parametrize("model", ["qwen2_moe", "qwen3_5_text"])
def test_a_c_program_runs_a_completed_library(release, client, model, converted):
    printed = client(converted(model))
    recorded = recorded_answers(release, model)
    assert printed["sampled"] == recorded["sampled"]
    for setting in ("default", "off", "lookup"):
        assert printed[f"{setting}_tokens"] == recorded["greedy"]


def test_gorgon_chat_takes_its_documented_flags(release, dist):
    chat = [dist / "bin" / "gorgon-chat", release / "bundles" / "eagle3", "-p", TEXT]
    settings = ["--max-tokens", GREEDY["max_tokens"], "--threads", 1, "--context-size", 256, "--token-ids"]
    assert run(*chat, *settings, "--raw").strip() == recorded_answers(release, "eagle3")["greedy"]
    sampled = [*chat, *settings, "--system", "Be brief.", "--temperature", 1.5, "--seed"]
    assert run(*sampled, 1) == run(*sampled, 1) != run(*sampled, 2)
