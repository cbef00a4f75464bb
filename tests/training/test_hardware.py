"""Where training runs. torch's accelerator is a stand-in here, with the calls of its real CUDA module."""

from unittest.mock import create_autospec

import pytest
import torch

from gorgon.errors import GorgonError
from gorgon.training.hardware import choose_hardware
from gorgon.training.options import TrainingOptions
from tests.training.support import torch_teacher


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Takes the type of the accelerator that torch has, and the value of --device."""

    def chosen(accelerator, device):
        found = accelerator and torch.device(accelerator)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: found)
        return choose_hardware(TrainingOptions("model", tmp_path, device=device))

    answers = {
        "mem_get_info": (60 * 10**9, 0),
        "is_bf16_supported": True,
        "get_device_name": "H100",
        "empty_cache": None,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name), return_value=answer))
    return chosen


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_gpu_is_taken_and_sized_by_its_free_memory(choose, device):
    hardware = choose("cuda", device)
    assert (hardware.device, hardware.name) == ("cuda", "H100")
    assert (hardware.dtype, hardware.memory) == (torch.bfloat16, 20 * 10**9)
    hardware.release_memory()
    torch.cuda.empty_cache.assert_called_once()


@pytest.mark.parametrize(("accelerator", "device"), [("cuda", "cpu"), ("mps", "auto"), (None, "auto")])
def test_otherwise_training_stays_on_the_cpu(choose, accelerator, device):
    hardware = choose(accelerator, device)
    assert (hardware.device, hardware.name, hardware.engine_device) == ("cpu", "cpu", device)
    hardware.release_memory()
    torch.cuda.empty_cache.assert_not_called()


@pytest.mark.parametrize("accelerator", [None, "mps"])
def test_a_gpu_that_torch_lacks_is_refused(choose, accelerator):
    with pytest.raises(GorgonError, match="--device cuda was given, but torch sees no GPU; install a CUDA build"):
        choose(accelerator, "cuda")


def test_cudnn_attention_is_off_while_the_teacher_is_open(base):
    flags = torch.backends.cuda
    flags.enable_cudnn_sdp(True)
    teacher = torch_teacher(base)
    assert not flags.cudnn_sdp_enabled()
    assert flags.flash_sdp_enabled() and flags.mem_efficient_sdp_enabled() and flags.math_sdp_enabled()
    teacher.close()
    assert flags.cudnn_sdp_enabled()
