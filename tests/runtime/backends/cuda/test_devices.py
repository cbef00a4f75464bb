"""Choosing a device, the JIT, and what crosses to the host. The emulator stands in for GPUs of every kind and size."""

import ctypes
import shutil
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from gorgon import Engine, GorgonError
from gorgon.evaluation.pair import engine_pair
from gorgon.formats.backends import Target
from gorgon.formats.manifest import Manifest
from gorgon.packaging.bundle import seal, write_bundle
from gorgon.packaging.jit.build import ModelBuild
from gorgon.runtime.backends.cuda import driver
from gorgon.runtime.scheduling.memory import Footprint
from tests.support import tiny
from tests.support.cuda import reference

PLAIN = {"quantization": "f16", "speculation": "off"}


@pytest.fixture
def plugged(emulator, monkeypatch):
    emulator.plug_in(monkeypatch)
    return emulator


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    made = tiny.make_model(num_hidden_layers=1, max_position_embeddings=128)
    return made, tiny.save(made, tmp_path_factory.mktemp("one-layer"))


def test_auto_compiles_for_the_gpu_and_its_planner_expects_cheap_rows(plugged, model, caplog):
    prompt = tiny.prompt(10) * 3
    with Engine(model[1], "f16") as engine:
        assert (engine.device, engine.device_note) == ("cuda", "Emulated GPU")
        engine.generate(prompt, max_tokens=1)
        assert engine.internals.library.state.proposals[0] == 16  # the widest search
        answer = engine.generate(prompt, max_tokens=6, ignore_eos=True)
    assert reference.shortfalls(model[0], prompt, answer.token_ids).max() < reference.NEAR_TIE
    assert "(f16, sm_90)" in caplog.text
    caplog.clear()
    Engine(model[1], "f16").close()
    assert "Compiling" not in caplog.text
    assert plugged.variable("used").value == 0


def counted(emulator, engine, prompt, **options):
    """Returns how far each of the emulator's counters moves during one answer."""
    counters = {name: emulator.variable(name) for name in ("launches", "copies", "downloads", "timers", "idle")}
    counters["graphs"] = emulator.variable("graphs", ctypes.c_int)
    before = {name: counter.value for name, counter in counters.items()}
    answer = engine.generate(prompt, ignore_eos=True, **options)
    return SimpleNamespace(answer=answer, **{name: counter.value - before[name] for name, counter in counters.items()})


def test_a_plain_step_is_one_graph_built_at_load_and_queued_before_the_last_one_ends(plugged, model):
    prompt = tiny.prompt(15)
    with Engine(model[1], **PLAIN) as engine:
        first = counted(plugged, engine, prompt, max_tokens=2)
        longer = counted(plugged, engine, prompt, max_tokens=12, temperature=1.0, top_p=0.5)
        scored = counted(plugged, engine, prompt, max_tokens=12, logprobs=2)
        reports = sum(engine.internals.library[name][:].nbytes for name in ("accepted_tokens", "accepted_sources"))
    assert first.graphs == longer.graphs == longer.timers == 0
    assert longer.launches == 12
    assert longer.idle == scored.idle == 2  # before the prefill, and after it
    assert longer.copies <= first.copies + 2 * 10
    assert 0 < longer.downloads <= 12 * (reports + 1024)
    logits = reference.logits(model[0], prompt + scored.answer.token_ids)[len(prompt) - 1 : -1, : tiny.TOKENS]
    expected = np.sort(logits - np.log(np.exp(logits).sum(1, keepdims=True)))[:, [-1, -1, -2]]
    found = [[each.logprob, *(value for _, value in each.top)] for each in scored.answer.logprobs]
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_a_step_of_lookup_is_two_graphs_built_at_load(plugged, model):
    with Engine(model[1], "f16", "lookup", device="cuda") as engine:
        run = counted(plugged, engine, tiny.prompt(3) * 3, max_tokens=12, logit_bias={70: 100.0})
    assert run.answer.token_ids == [70] * 12
    assert run.answer.steps < 11
    assert run.launches == 1 + 2 * run.answer.steps
    assert run.graphs == run.timers == 0


def test_without_a_driver_auto_takes_the_cpu_and_cuda_is_refused(model, monkeypatch):
    monkeypatch.delenv("GORGON_DEVICE")
    monkeypatch.setattr(driver, "DRIVER_LIBRARY", "libno-such-driver.so")
    with Engine(model[1], **PLAIN) as engine:
        assert engine.device == "cpu"
    with pytest.raises(GorgonError, match="no NVIDIA driver"):
        Engine(model[1], device="cuda")
    monkeypatch.setenv("GORGON_DEVICE", "gpu")
    with pytest.raises(GorgonError, match="GORGON_DEVICE is 'gpu'; give one of auto, cpu, cuda"):
        Engine(model[1])


def _no_compiler(emulator, monkeypatch, tmp_path):
    monkeypatch.setattr("gorgon.compiler.backends.cuda.toolchain._compilers", lambda: iter([]))
    monkeypatch.setenv("GORGON_JIT_POLICY", "REDO")


OBSTACLES = {
    "compute capability 7.5": lambda emulator, *_: emulator.become((7, 5)),
    "needs NVRTC or nvcc": _no_compiler,
    "f32 runs only on the CPU": lambda *_: {"quantization": "f32"},
    "0 MB of GPU memory are available": lambda emulator, *_: setattr(emulator.variable("memory"), "value", 10**8),
    # Another process takes the memory after it was counted.
    "ran out of memory while loading": lambda emulator, *_: setattr(
        emulator.variable("hidden"), "value", 2**32 - 10**6
    ),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_unusable_gpu_is_an_error_or_a_reason(plugged, model, reason, monkeypatch, tmp_path, caplog):
    options = {**PLAIN, **(OBSTACLES[reason](plugged, monkeypatch, tmp_path) or {})}
    with pytest.raises(GorgonError, match=reason):
        Engine(model[1], device="cuda", **options)
    with Engine(model[1], **options) as engine:
        assert engine.device == "cpu"
        assert reason in engine.device_note
    assert "leaving the GPU unused" in caplog.text
    assert reason in caplog.text
    assert plugged.variable("used").value == 0


def test_auto_leaves_a_gpu_that_has_room_for_little_context(plugged, model, monkeypatch):
    with Engine(model[1], **PLAIN) as engine:
        footprint = Footprint.of(engine.manifest)
    room = footprint.weights + footprint.workspace + footprint.sequence(64)
    monkeypatch.setattr("gorgon.runtime.backends.cuda.device._usable_memory", lambda free: room)
    with Engine(model[1], **PLAIN) as engine:
        assert engine.device_note == "the CPU, since Emulated GPU has room for only 64 tokens"
    with Engine(model[1], device="cuda", **PLAIN) as engine:
        assert engine.device_note == "Emulated GPU, with room for 64 tokens"
    with Engine(model[1], context_window_size=64, **PLAIN) as engine:
        assert engine.device == "cuda"


def test_a_pair_of_engines_shares_one_device(plugged, model, monkeypatch):
    with engine_pair(model[1], PLAIN) as engines:
        assert [engine.device for engine in engines] == ["cuda", "cuda"]
    monkeypatch.setattr("gorgon.evaluation.pair._MEMORY_SHARE", 1e-4)
    with engine_pair(model[1], PLAIN) as engines:
        assert [engine.device for engine in engines] == ["cpu", "cpu"]
    with pytest.raises(GorgonError, match="two engines must share"), engine_pair(model[1], {**PLAIN, "device": "cuda"}):
        pass


def test_old_graphs_give_way_when_memory_runs_out(plugged, model):
    with Engine(model[1], **PLAIN) as engine:
        plugged.variable("hidden").value = plugged.variable("memory").value - plugged.variable("used").value
        for length in (3, 5, 9):  # the first has no graph from the load, and takes the room of all that do
            answer = engine.generate(tiny.prompt(length), max_tokens=2, ignore_eos=True)
            assert reference.shortfalls(model[0], tiny.prompt(length), answer.token_ids).max() < reference.NEAR_TIE


def test_heads_too_wide_for_shared_memory(plugged, tmp_path):
    plugged.become((8, 6))
    with pytest.raises(GorgonError, match="too wide for sm_86"):
        Engine(tiny.save(tiny.make_model(num_hidden_layers=1, head_dim=1024), tmp_path), device="cuda", **PLAIN)


def test_a_fault_of_the_model_is_not_blamed_on_the_gpu(plugged, tmp_path, caplog):
    with pytest.raises(GorgonError, match=r"config\.json"):
        Engine(tmp_path)
    assert "GPU" not in caplog.text


def test_bundles_keep_to_their_devices(plugged, model, tmp_path, monkeypatch):
    plan, for_cpu, for_gpu = ModelBuild.make(model[1], **PLAIN), tmp_path / "cpu", tmp_path / "gpu"
    write_bundle(plan, for_cpu)
    write_bundle(replace(plan, request=replace(plan.request, target=Target("cuda", ("sm_90",)))), for_gpu)
    with Engine(for_cpu, speculation="off") as engine:
        assert engine.device_note == "the CPU, since the bundle is compiled for CPUs"
    for bundle, device, cure in ((for_cpu, "cuda", "--target cuda"), (for_gpu, "cpu", "--target host")):
        with pytest.raises(GorgonError, match=cure):
            Engine(bundle, device=device)

    foreign = shutil.copytree(for_gpu, tmp_path / "foreign")
    with zipfile.ZipFile(for_gpu / "model.cuda") as old, zipfile.ZipFile(foreign / "model.cuda", "w") as new:
        for name in old.namelist():
            new.writestr(name, b"of a later toolkit" if name.endswith(".cubin") else old.read(name))
    with pytest.raises(GorgonError, match="missing or damaged"):
        Engine(foreign)
    seal(foreign, Manifest.read(foreign))
    with pytest.raises(GorgonError, match="upgrade the driver, or compile it with CUDA 13"):
        Engine(foreign)

    plugged.become((8, 9))
    with pytest.raises(GorgonError, match="is for sm_90, not for Emulated GPU"):
        Engine(for_gpu)
    monkeypatch.setattr(driver, "DRIVER_LIBRARY", "libno-such-driver.so")
    with pytest.raises(GorgonError, match="needs a GPU, but there is no NVIDIA driver"):
        Engine(for_gpu)


@pytest.mark.parametrize(
    ("capability", "variant"),
    [
        ((8, 0), "sm_80"),
        ((8, 9), "sm_80"),
        ((9, 0), "sm_90"),
        ((10, 3), "sm_100"),
        ((11, 0), "sm_80"),
        ((12, 1), "sm_120"),
    ],
)
def test_each_generation_gets_code_that_it_can_run(plugged, capability, variant):
    plugged.become(capability)
    assert driver.find_gpu().best_variant(("sm_120", "sm_100", "sm_90", "sm_80")) == variant
