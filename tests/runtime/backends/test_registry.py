"""A third back end needs its own package and one line in the registry, and nothing else in the runtime."""

import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gorgon import Engine, GorgonError
from gorgon.compiler.backends import cpu as cpu_compiler
from gorgon.evaluation.pair import engine_pair
from gorgon.formats.backends import BACKENDS
from gorgon.formats.manifest import Manifest
from gorgon.packaging.bundle import seal, write_bundle
from gorgon.packaging.jit.build import ModelBuild
from gorgon.runtime.backends.base import Device, DeviceAbsent, Library
from gorgon.runtime.backends.cpu.device import CpuDevice
from gorgon.runtime.scheduling.memory import Footprint, MemoryPolicy
from tests.support import tiny

PLAIN = {"quantization": "f32", "speculation": "off"}
ANSWER = {"max_tokens": 12, "ignore_eos": True, "logprobs": 2}


class Detached:
    """A tensor in the toy's own memory: a read gives a copy, so only a write through the index arrives."""

    def __init__(self, array):
        self.shape = array.shape
        self._array = array

    def __getitem__(self, index):
        return self._array[index].copy()

    def __setitem__(self, index, values):
        self._array[index] = values


class ToyLibrary(Library):
    """Runs the CPU's code, behind nothing but the interface."""

    device = "toy"

    def __init__(self, inner):
        self._inner = inner
        self.manifest = inner.manifest
        self.isa = inner.isa
        self.calls = []
        self.bind_state()

    def __getitem__(self, name):
        return Detached(self._inner[name])

    def call(self, entry_point, sequences, level=0):
        self.calls.append(entry_point)
        self._inner.call(entry_point, sequences, level)

    def time_kernels(self, on):
        return []

    def copy_state(self, source, target):
        self._inner.copy_state(source, target)

    def close(self):
        self.unbind_state()
        self._inner.close()


class ToyDevice(Device):
    backend = "toy"
    kind = "toy chip"
    compile_target = "toy"
    reserves_memory = True
    name = "Toy 1"
    fault = None
    memory = 2**30

    @classmethod
    def probe(cls):
        if cls.fault:
            raise cls.fault
        return cls()

    def target(self, variants):
        return CpuDevice().target(variants)

    def free_memory(self):
        return self.memory

    def memory_policy(self, budget):
        return MemoryPolicy(budget or self.memory, prefix_cache_bytes=0, unit="MB of toy memory", cure="buy Toy 2")

    def load(self, files, memory, threads):
        return ToyLibrary(CpuDevice().load(files, memory, threads))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    """Registers the toy beside the CPU, whose compiler it borrows. A real GPU must not win over it."""
    monkeypatch.delenv("GORGON_DEVICE")
    monkeypatch.setattr("gorgon.runtime.backends.cuda.driver.DRIVER_LIBRARY", "libno-such-driver.so")
    monkeypatch.setattr("gorgon.runtime.backends.cuda.driver._has_card", lambda: False)
    monkeypatch.setitem(BACKENDS, "toy", "model.toy")
    monkeypatch.setitem(sys.modules, "gorgon.runtime.backends.toy.device", SimpleNamespace(DEVICE=ToyDevice))
    monkeypatch.setitem(sys.modules, "gorgon.compiler.backends.toy", cpu_compiler)


@pytest.mark.parametrize("device", ["toy", "auto"])
def test_it_is_found_by_name_and_by_auto(plain, tiny_folder, device):
    expected = plain.generate(tiny.prompt(20), **ANSWER)
    with Engine(tiny_folder, device=device, **PLAIN) as engine:
        answer = engine.generate(tiny.prompt(20), **ANSWER)
        assert (engine.device, engine.device_note) == ("toy", "Toy 1")
        assert engine.internals.library.calls.count("verify") == 12
    assert (answer.token_ids, answer.logprobs) == (expected.token_ids, expected.logprobs)


def test_it_is_among_the_choices(tiny_folder):
    with pytest.raises(GorgonError, match="device is 'tpu'; give one of auto, cpu, cuda, toy"):
        Engine(tiny_folder, device="tpu")


@pytest.mark.parametrize(("error", "warns"), [(DeviceAbsent, False), (GorgonError, True)])
def test_auto_passes_over_it_with_its_reason(tiny_folder, monkeypatch, caplog, error, warns):
    monkeypatch.setattr(ToyDevice, "fault", error("the toy is asleep; wake it"))
    with Engine(tiny_folder, **PLAIN) as engine:
        assert engine.device_note == ("the CPU, since the toy is asleep" if warns else "the CPU")
    assert ("leaving the toy chip unused: the toy is asleep; wake it" in caplog.text) == warns
    with pytest.raises(error, match="wake it"):
        Engine(tiny_folder, device="toy", **PLAIN)


def test_its_memory_policy_sets_the_context(plain, tiny_folder, monkeypatch):
    footprint = Footprint.of(plain.manifest)
    monkeypatch.setattr(ToyDevice, "memory", footprint.weights + footprint.workspace + footprint.sequence(128))
    with Engine(tiny_folder, device="toy", **PLAIN) as engine:
        assert engine.context_window_size == 128
    with pytest.raises(GorgonError, match="MB of toy memory are available; buy Toy 2"):
        Engine(tiny_folder, device="toy", context_window_size=512, **PLAIN)


def test_a_pair_of_engines_shares_it(tiny_folder, monkeypatch):
    with engine_pair(tiny_folder, PLAIN) as engines:
        assert [engine.device for engine in engines] == ["toy", "toy"]
    monkeypatch.setattr("gorgon.evaluation.pair._MEMORY_SHARE", 1e-4)
    with pytest.raises(GorgonError, match="two engines must share the toy chip"):
        engine_pair(tiny_folder, {**PLAIN, "device": "toy"}).__enter__()


def test_a_bundle_names_it(plain, tiny_folder, tmp_path, monkeypatch):
    bundle = tmp_path / "bundle"
    write_bundle(ModelBuild.make(tiny_folder, **PLAIN), bundle)
    with pytest.raises(GorgonError, match=r"compiled for CPUs.*--target toy"):
        Engine(bundle, device="toy")

    shutil.move(bundle / "model.so", bundle / "model.toy")
    seal(bundle, replace(Manifest.read(bundle), backend="toy"))
    with Engine(bundle, speculation="off") as engine:
        assert engine.device == "toy"
        assert engine.generate([5, 6], **ANSWER).token_ids == plain.generate([5, 6], **ANSWER).token_ids
    with pytest.raises(GorgonError, match=r"compiled for toy chips.*--target host"):
        Engine(bundle, device="cpu")
    monkeypatch.setattr(ToyDevice, "fault", DeviceAbsent("there is none; buy one"))
    with pytest.raises(GorgonError, match="needs a toy chip, but there is none; compile it"):
        Engine(bundle)
