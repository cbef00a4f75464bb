"""What CMake builds and installs, and programs made with it."""

import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gorgon import __version__
from gorgon.cache import Cache
from gorgon.formats.manifest import Manifest, Variant
from gorgon.packaging.jit.build import ModelBuild
from gorgon.support import host
from tests.runtime.native.support import PROGRAMS, SOURCES, build, run, seal, text
from tests.support.folders import write_files

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
QUESTION = [{"role": "user", "content": "Où?"}]


def chat(installed, *arguments, lines=""):
    command = [installed / "bin" / "gorgon-chat", *map(str, arguments)]
    result = subprocess.run(command, input=lines.encode(), capture_output=True, env={}, timeout=60, check=False)
    return result.returncode, result.stdout.decode(), result.stderr.decode()


def test_chat_answers_once(installed, bundle, plain):
    status, answer, speed = chat(installed, bundle, "-p", "Où?", "--max-tokens", 30)
    assert (status, answer) == (0, plain.generate(QUESTION, max_tokens=30).text + "\n")
    assert re.fullmatch(r"[\d.]+ tokens/s, [\d.]+ tokens/step\n", speed)
    flags = ["--raw", "--token-ids", "--temperature", 1.5, "--seed", -4, "--threads", 3, "--context-size", 20]
    expected = plain.generate("ab", temperature=1.5, seed=-4, max_tokens=18).token_ids
    assert chat(installed, "-p", "ab", bundle, *flags)[1] == " ".join(map(str, expected)) + "\n"


def test_chat_keeps_a_conversation_through_an_error_until_a_reset(installed, bundle, plain):
    lines = f"Où?\r\n\n{text(600)}\nMore\n/stats\n/reset\nOù?"
    status, answers, notes = chat(installed, bundle, "--system", "S", "--max-tokens", 9, lines=lines)
    opening = [{"role": "system", "content": "S"}, *QUESTION]
    first = plain.generate(opening, max_tokens=9)
    later = [{"role": "assistant", "content": first.text.split("\0")[0]}, {"role": "user", "content": "More"}]
    second = plain.generate(opening + later, max_tokens=9)
    assert (status, answers) == (0, f"{first.text}\n{second.text}\n{first.text}\n")
    assert "error: the prompt has" in notes
    assert int(re.search(r"\((\d+) cached\)", notes)[1]) >= first.prompt_tokens


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ([], "usage:"),
        (["nowhere"], "cannot read nowhere/manifest.json"),
        (["b", "--threads", "1.5"], "--threads takes a whole number"),
        (["b", "--colour", "red"], "--colour is unknown"),
        (["b", "-p"], "lacks its value"),
        (["b", "hello"], "put a prompt in quotes"),
    ],
)
def test_chat_explains_bad_arguments(installed, arguments, error):
    status, answer, message = chat(installed, *arguments)
    assert (status, answer) == (1, "")
    assert error in message


def test_an_interrupt_at_the_prompt_leaves(installed, bundle):
    command = [installed / "bin" / "gorgon-chat", bundle, "--token-ids", "--max-tokens", "1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"a\n")
        assert process.stdout.readline().strip().isdigit()
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 128 + signal.SIGINT


@linux_only
def test_chat_says_that_the_disk_is_full(installed, bundle):
    command = [installed / "bin" / "gorgon-chat", bundle, "-p", "Hello", "--token-ids"]
    with open("/dev/full", "w") as full:  # noqa: PTH123
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.startswith("error: the disk is full")


@linux_only
def test_the_library_is_small_and_exports_only_the_api(installed, runtime):
    library = installed / "lib" / "libgorgon.so"
    declared = re.findall(r"^GORGON_API .*?(\w+)\(", (installed / "include" / "gorgon.h").read_text(), re.M)
    assert sorted(run("nm", "-D", "--defined-only", "-j", library).split()) == sorted(declared)
    assert 0 < library.stat().st_size < 2_000_000
    archived = run("nm", "-g", "--defined-only", "-j", installed / "lib" / "libgorgon.a").split()
    assert [name for name in archived if not name.startswith(("gorgon_", "gt_"))] == ["__TVMBackendParallelLaunch"]

    assert runtime.c.gorgon_version().decode() == __version__
    assert f'"{__version__}"' in (installed / "lib/cmake/gorgon/gorgonConfigVersion.cmake").read_text()


def test_the_released_structs_keep_their_layout_and_have_no_padding(tmp_path):
    """A program that was built against the first header must go on working."""
    released = {
        "model_options": "size:8 max_memory:8 threads context_size speculation draft_rows",
        "model_info": "size:8 name:8 quantization:8 drafter:8 isa:8 context_size vocabulary_size threads max_sessions",
        "options": "size:8 stop:8 stop_count:8 logit_bias:8 logit_bias_count:8 seed:8 max_tokens top_k temperature "
        "top_p min_p repetition_penalty presence_penalty frequency_penalty has_seed ignore_eos",
        "delta": "size:8 text:8 text_length:8 tokens:8 token_count:8 finish reserved",
        "statistics": "size:8 prefill_seconds:8 decode_seconds:8 prompt_tokens cached_tokens generated_tokens steps",
        "bias": "token value",
        "message": "role:8 content:8",
    }
    checks = ["sizeof(gorgon_bias) == 8 && sizeof(gorgon_message) == 16"]  # these come in arrays, and cannot grow
    for name, fields in released.items():
        offset = 0
        for field, _, width in (field.partition(":") for field in fields.split()):
            checks.append(f"offsetof(gorgon_{name}, {field}) == {offset}")
            checks.append(f"sizeof(((gorgon_{name} *)0)->{field}) == {width or 4}")
            offset += int(width or 4)
        assert offset % 8 == 0
    source = tmp_path / "layout.c"
    source.write_text("#include <gorgon.h>\n" + "".join(f'_Static_assert({check}, "{check}");\n' for check in checks))
    run("cc", "-fsyntax-only", f"-I{SOURCES / 'include'}", source)


def test_the_manuals_example_builds_with_find_package(installed, bundle, plain, tmp_path):
    manual = (Path(__file__).parents[3] / "docs" / "c-api.md").read_text()
    program, project = (re.search(rf"```{kind}\n(.*?)```", manual, re.S)[1] for kind in ("c", "cmake"))
    (tmp_path / "hello.c").write_text(program)
    static = "add_executable(alone hello.c)\ntarget_link_libraries(alone gorgon::static)"
    (tmp_path / "CMakeLists.txt").write_text(project + static)
    folder = build(tmp_path, tmp_path / "build", CMAKE_PREFIX_PATH=installed)
    expected = plain.generate([{"role": "user", "content": "How does a rainbow form?"}], max_tokens=100).text
    assert run(folder / "hello", bundle) == run(folder / "alone", bundle) == expected


def test_linked_code_runs_a_bundle_without_its_library(installed, tiny_folder, copied, plain, tmp_path):
    manifest = Manifest.read(copied)
    plan = ModelBuild.make(tiny_folder, "f32", "off")
    objects = replace(plan, request=replace(plan.request, keep_objects=True)).library(Cache()).glob("*.o")
    names = [manifest.symbol(manifest.variants[0].isa, entry) for entry in manifest.entries]
    declarations = "".join(f"int32_t {name}(void **, const int32_t *);\n" for name in names)
    rows = "".join(f'{{"{name}", {name}}}, ' for name in names)
    table = tmp_path / "table.c"
    table.write_text(
        f'#include "linked.h"\n{declarations}const GorgonSymbol gorgon_linked_symbols[] = {{{rows}{{0}}}};'
    )
    core = SOURCES / "core"
    sources = [table, core / "library.c", SOURCES / "examples" / "chat.c", *objects, installed / "lib" / "libgorgon.a"]
    flags = ["-DGORGON_LINKED_MODELS", f"-I{core}", f"-I{SOURCES / 'include'}", "-pthread", "-lm", "-ldl"]
    run("cc", *sources, *flags, "-o", tmp_path / "linked")
    (copied / "model.so").unlink()
    seal(copied, variants=(Variant("for_another_cpu", ()), *manifest.variants))
    answer = run(tmp_path / "linked", copied, "-p", "Où?", "--max-tokens", 30, "--threads", 2)
    assert answer == plain.generate(QUESTION, max_tokens=30).text + "\n"


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    """Reads /proc and /sys under its working folder."""
    program = tmp_path_factory.mktemp("probe") / "probe"
    sources = [PROGRAMS / "probe.c", SOURCES / "platform" / "limits.c", SOURCES / "platform" / "cpu.c"]
    run("cc", *sources, '-DGORGON_SYSTEM_ROOT="."', f"-I{SOURCES}", f"-I{SOURCES / 'include'}", "-o", program)
    return program


@linux_only
@pytest.mark.parametrize(
    "files",
    [
        {"proc/meminfo": "MemTotal: 9 kB\nMemAvailable:  2000 kB"},
        {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/cpu.max": "max 100000", "sys/fs/cgroup/memory.max": "max"},
        {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "50000 100000", "sys/fs/cgroup/memory.max": "77"},
        {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "100001 100000"},
        {
            "proc/self/cgroup": "4:memory:/y\n3:cpuacct,cpu:/x\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/y/memory.limit_in_bytes": "5000",
        },
    ],
)
def test_cores_memory_and_features_are_those_that_python_finds(probe, tmp_path, files):
    root, names = write_files(tmp_path, files), sorted({name for names in host.ISA_FEATURES.values() for name in names})
    cores, memory, *features = run(probe, *names, cwd=root).split()
    assert (int(cores), int(memory)) == (host.available_cores(root), host.available_memory(root))
    assert features == [name for name in names if name in host.cpu_features()]


@linux_only
def test_default_threads_follow_the_affinity(probe, tmp_path):
    one_core = {min(os.sched_getaffinity(0))}
    assert run("taskset", "-c", *one_core, probe, cwd=tmp_path).split()[0] == "1"


@pytest.mark.parametrize("name", ["weights.safetensors", "model.so", "text.bin"])
@pytest.mark.parametrize("answering", [False, True])
def test_chat_says_that_a_file_was_overwritten(installed, copied, name, answering):
    flags = ["--raw", "--token-ids", "--threads", "2", "--max-tokens", "400"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [installed / "bin" / "gorgon-chat", copied, *flags]
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        process.stdin.write(b"a\n")
        if answering:
            process.stdout.read(1)
            process.send_signal(signal.SIGSTOP)  # in the middle of its answer
        else:
            process.stdout.readline()
        os.truncate(copied / name, 0)  # as cp begins
        process.send_signal(signal.SIGCONT)
        _, message = process.communicate(b"b\n", timeout=60)
    assert process.returncode == 1
    assert message.decode() == f"error: {copied / name} was overwritten while the model was running; start again\n"
