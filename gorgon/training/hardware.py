"""Where training runs, and the sizes that suit that place."""

from dataclasses import dataclass

import torch

from gorgon.errors import GorgonError
from gorgon.formats.backends import BACKENDS, CPU
from gorgon.training.base import Base
from gorgon.training.options import TrainingOptions
from gorgon.training.teacher import EngineTeacher, Teacher

CPU_MEMORY = 3 * 10**9
LARGE_GPU_MEMORY = 30e9  # free bytes above which a GPU gets the larger batches


@dataclass(frozen=True)
class Hardware:
    """A device and the sizes that suit it.

    A CPU sees a hundred times fewer tokens than a GPU, and spends them on short prompts and shallow drafts.
    """

    device: str
    dtype: torch.dtype
    memory: int  # bytes: for keys and values while writing, then for features
    round_prompts: tuple[int, int]  # the least and the most prompts written at once
    long_share: float  # of prompts that hold a passage or earlier turns
    write_share: float  # of the time
    batch_rows: int
    learning_rate: float
    depth: int
    draft_vocab: int
    engine_device: str = "auto"  # the engine may have a GPU that torch lacks
    band_rows: int | None = None  # that the optimizer orthogonalises together; None is a whole matrix
    fine_tuning_rate: float = 3e-4  # the learning rate of heads that are trained already

    @property
    def name(self) -> str:
        return CPU if self.device == CPU else torch.get_device_module(self.device).get_device_name()

    def release_memory(self) -> None:
        """Gives back the GPU memory that torch has cached."""
        if self.device != CPU:
            torch.get_device_module(self.device).empty_cache()


def choose_hardware(options: TrainingOptions) -> Hardware:
    gpu = _find_gpu()
    if options.device not in ("auto", CPU, gpu):
        raise GorgonError(
            f"--device {options.device} was given, but torch sees no GPU; "
            f"install a {options.device.upper()} build of torch or drop it"
        )
    memory = int(options.memory_gb * 1e9) if options.memory_gb else None
    if gpu and options.device != CPU:
        module = torch.get_device_module(gpu)
        free, _total = module.mem_get_info()
        return Hardware(
            device=gpu,
            dtype=torch.bfloat16 if module.is_bf16_supported() else torch.float32,
            memory=memory or free // 3,
            round_prompts=(512, 8192),
            long_share=0.33,
            write_share=0.55,
            batch_rows=12288 if free > LARGE_GPU_MEMORY else 2048,
            learning_rate=1.5e-3,
            depth=5,
            draft_vocab=16384,
        )
    return Hardware(
        device=CPU,
        dtype=torch.bfloat16 if _has_bfloat16_instructions() else torch.float32,
        memory=memory or CPU_MEMORY,
        round_prompts=(16, 256),
        long_share=0.09,
        write_share=0.3,  # Reading the text back for its features takes about twice as long again.
        batch_rows=512,
        learning_rate=3e-3,
        fine_tuning_rate=1.5e-4,  # Batches are small and noisy, so four times this rate undoes more than it teaches.
        depth=3,
        draft_vocab=12288,
        band_rows=128,
        engine_device=CPU if options.device == CPU else "auto",
    )


def _find_gpu() -> str | None:
    """Returns the type of torch's accelerator, if it has one that is also a back end of Gorgon."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator and accelerator.type in BACKENDS else None


def _has_bfloat16_instructions() -> bool:
    """Returns whether the CPU computes in bfloat16. Emulated, it is slower than float32."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)())


def open_teacher(base: Base, hardware: Hardware, model: str, context: int) -> Teacher:
    if hardware.device != CPU:
        from gorgon.training.torch_teacher import TorchTeacher

        if TorchTeacher.supports(base.checkpoint.config):
            stop_ids = base.tokenizer.stop_ids
            return TorchTeacher(
                base.checkpoint, stop_ids, base.logit_scale, hardware.device, hardware.dtype, hardware.memory
            )
    return EngineTeacher(model, context, hardware.engine_device)
