"""A GPU is mentioned only on a machine that has one."""

import subprocess

import pytest

from gorgon import Engine, GorgonError
from gorgon.packaging.bundle import write_bundle
from gorgon.packaging.jit.build import ModelBuild
from gorgon.runtime.backends.cuda import driver
from tests.support.folders import write_files

PLAIN = {"quantization": "f32", "speculation": "off"}
OTHERS = [("0x8086", "0x030000"), ("0x10de", "0x040300")]  # Intel's graphics, and NVIDIA's sound
CARD = ("0x10de", "0x030200")
CARDLESS_DRIVER = """
int cuInit(unsigned flags) { return 100; }
int cuGetErrorString(int status, const char** text) { *text = "no CUDA-capable device is detected"; return 0; }
"""


@pytest.fixture
def plug(tmp_path, monkeypatch):
    """Fills the PCI bus of a machine that has no driver."""
    monkeypatch.delenv("GORGON_DEVICE")
    monkeypatch.setattr(driver, "DRIVER_LIBRARY", "libno-such-driver.so")
    monkeypatch.setattr(driver, "PCI_DEVICES", tmp_path / "pci")

    def plug(*devices):
        for slot, (vendor, kind) in enumerate(devices):
            write_files(tmp_path / "pci", {f"{slot}/vendor": f"{vendor}\n", f"{slot}/class": f"{kind}\n"})

    return plug


def note(model):
    with Engine(model, **PLAIN) as engine:
        return engine.device_note


def test_only_a_card_makes_a_missing_driver_worth_a_note(plug, tiny_folder, caplog):
    assert note(tiny_folder) == "the CPU"  # with no bus at all, as on a Mac
    plug(*OTHERS)
    assert note(tiny_folder) == "the CPU"
    assert "GPU" not in caplog.text
    plug(*OTHERS, CARD)
    assert note(tiny_folder) == "the CPU, since there is no NVIDIA driver on this machine"
    assert "leaving the GPU unused" in caplog.text


def test_a_driver_without_a_card_gets_no_note(plug, tiny_folder, tmp_path, monkeypatch, caplog):
    library = tmp_path / "libcuda.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=CARDLESS_DRIVER, text=True, check=True)
    monkeypatch.setattr(driver, "DRIVER_LIBRARY", str(library))
    assert note(tiny_folder) == "the CPU"
    assert "GPU" not in caplog.text
    with pytest.raises(GorgonError, match="finds no GPU"):
        Engine(tiny_folder, device="cuda")
    plug(CARD)
    assert "no CUDA-capable device" in note(tiny_folder)


@pytest.mark.extended
def test_a_bundle_for_cpus_says_so_only_beside_a_card(plug, tiny_folder, tmp_path):
    write_bundle(ModelBuild.make(tiny_folder, **PLAIN), tmp_path / "bundle")
    assert note(tmp_path / "bundle") == "the CPU"
    plug(CARD)
    assert note(tmp_path / "bundle") == "the CPU, since the bundle is compiled for CPUs"
