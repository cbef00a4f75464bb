"""Consumer and integrated cards: the code that each gets, and the memory that it counts on."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from tvm.relax import op

from gorgon import Engine, GorgonError
from gorgon.compiler.backends.cuda import CudaBackend, toolchain
from gorgon.compiler.request import LibraryRequest
from gorgon.formats.backends import Card, Target
from gorgon.runtime.backends.cuda import driver
from gorgon.runtime.backends.cuda.device import CudaDevice
from gorgon.tir_kernels.cuda.architectures import find_architecture
from tests.support import tiny
from tests.support.cuda import reference
from tests.support.programs import compile_for, loaded
from tests.support.standard_operators import program_of

KIB = 1024
ORIN = {"capability": (8, 7), "multiprocessors": 16, "integrated": True}
THOR = {"capability": (11, 0), "multiprocessors": 20, "integrated": True}
SPARK = {"capability": (12, 1), "multiprocessors": 48, "integrated": True}
RTX_5070 = {"capability": (12, 0), "multiprocessors": 48}


@pytest.fixture
def plugged(emulator, monkeypatch):
    emulator.plug_in(monkeypatch)
    return emulator


def adding():
    """Its kernels that loop over elements have a block for each multiprocessor."""
    return program_of({"sum": lambda g, x, y: op.add(x, op.abs(y))})


def run(emulator, folder, target=None):
    """Returns the variant that ran, and whether the driver had to translate PTX."""
    device = CudaDevice.probe()
    if target:
        device.target = lambda variants: target
    translated = emulator.variable("translated")
    translated.value = 0
    with loaded(adding(), device, folder) as library:
        library["x"][:3] = 2.0
        library["y"][:3] = -5.0
        library.state.row_count[0] = 3
        library.call("run", 1)
        assert (library["sum"][:3] == 7.0).all()
        return library.isa, translated.value > 0


def grid_widths(folder, variant):
    with zipfile.ZipFile(folder / "model.cuda") as archive:
        launches = json.loads(archive.read(f"{variant}/plan.json"))["launches"]
    return {launch["grids"][""][0] for launch in launches.values() if not launch["sizes"]}


@pytest.mark.parametrize(("card", "variant"), [(ORIN, "sm_87"), (THOR, "sm_110"), (SPARK, "sm_121")])
def test_the_jit_compiles_machine_code_for_the_very_card(plugged, tmp_path, card, variant):
    plugged.become(**card)
    assert run(plugged, tmp_path) == (variant, False)
    assert grid_widths(tmp_path, variant) == {card["multiprocessors"]}


def test_a_card_s_limits_reach_the_schedules_and_the_cache_key(plugged):
    def request(capability, multiprocessors):
        plugged.become(capability, multiprocessors)
        return LibraryRequest(tiny.CONFIG, "q4", CudaDevice.probe().target(CudaBackend.variants))

    a100, small, large = request((8, 0), 108), request((8, 9), 24), request((8, 9), 128)
    assert a100.target.card == Card(108, 163 * KIB, 164 * KIB)
    assert small.target.card == Card(24, 99 * KIB, 100 * KIB)
    assert small.cache_key() != large.cache_key()
    assert LibraryRequest.from_json(small.to_json()) == small
    preset = find_architecture("sm_80")
    expected = replace(preset, shared_bytes=163 * KIB, shared_bytes_per_multiprocessor=164 * KIB)
    assert find_architecture("sm_80", a100.target.card) == expected != preset


@pytest.mark.parametrize("card", [ORIN, SPARK])
def test_a_bundle_falls_back_on_ptx_where_its_machine_code_does_not_run(plugged, tmp_path, card):
    plugged.become(**card)
    assert run(plugged, tmp_path, Target("cuda", ("sm_120", "sm_80"))) == ("sm_80", True)


def test_a_bundle_s_machine_code_runs_on_later_cards_of_its_generation(plugged, tmp_path):
    plugged.become((8, 9))
    assert run(plugged, tmp_path, Target("cuda", ("sm_120", "sm_80"))) == ("sm_80", False)


def test_a_card_that_is_newer_than_the_compiler_gets_ptx(plugged, tmp_path, monkeypatch):
    plugged.become(**RTX_5070)
    monkeypatch.setattr(plugged, "architectures", {"sm_80", "sm_86", "sm_87", "sm_89", "sm_90"})  # CUDA 12.4's
    assert run(plugged, tmp_path) == ("sm_120", True)
    monkeypatch.setattr(plugged, "architectures", {"sm_80"})  # which lacks programmatic dependent launch
    with pytest.raises(GorgonError, match="cannot compile for sm_120; upgrade it"):
        run(plugged, tmp_path)


def test_nvrtc_makes_that_ptx_for_a_generation_that_later_cards_can_run(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDACXX", raising=False)
    compiler = toolchain.find_cuda_compiler()
    compiler.architectures = {"sm_80", "sm_90"}
    monkeypatch.setattr(toolchain, "_compilers", lambda: iter([compiler]))
    compile_for(Target("cuda", ("sm_120",)), adding(), tmp_path)
    with zipfile.ZipFile(tmp_path / "model.cuda") as archive:
        assert b".target sm_90\n" in archive.read("sm_120/0.ptx")  # not sm_90a, which only Hopper runs


def test_an_integrated_gpu_counts_the_page_cache_as_free(plugged, monkeypatch):
    monkeypatch.setattr(driver, "available_memory", lambda: 3 * 2**30)
    plugged.variable("page_cache").value = 2**32 - 10**8
    assert CudaDevice.probe().memory_policy(None).available == 0
    plugged.become(**ORIN)
    assert 2 * 2**30 < CudaDevice.probe().memory_policy(None).available < 3 * 2**30


@pytest.mark.slow
@pytest.mark.parametrize("card", [ORIN, THOR, RTX_5070])
def test_a_model_answers_on_a_small_card_whose_memory_is_full_of_cached_files(plugged, tmp_path, card):
    plugged.become(**card)
    plugged.variable("page_cache").value = 2**32 - 10**8 if card.get("integrated") else 0
    model, prompt = tiny.make_model(num_hidden_layers=1, max_position_embeddings=256), tiny.prompt(150)
    with Engine(tiny.save(model, tmp_path), "f16", "off") as engine:
        assert engine.device == "cuda"
        answer = engine.generate(prompt, max_tokens=4, ignore_eos=True)
    assert np.max(reference.shortfalls(model, prompt, answer.token_ids)) < reference.NEAR_TIE
