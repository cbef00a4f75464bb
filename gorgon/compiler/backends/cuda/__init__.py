"""Compiles for NVIDIA GPUs: TVM prints the kernels as CUDA C, and NVRTC or nvcc makes machine code of that."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from gorgon.compiler.backends.base import Backend, VariantBuild
from gorgon.compiler.backends.cuda.toolchain import find_cuda_compiler
from gorgon.errors import GorgonError
from gorgon.formats.backends import BACKENDS, Target
from gorgon.tir_kernels.cuda.architectures import ARCHITECTURES, GENERATIONS, Architecture, find_architecture

if TYPE_CHECKING:
    from gorgon.compiler.request import LibraryRequest
    from gorgon.tir_kernels.schedules import Schedules

CUDA = "cuda"


class CudaBackend(Backend):
    max_rows = 2048  # tensor cores need long chunks of a prompt
    max_outputs = 256  # logits for all of those would take gigabytes
    variants = tuple(each.name for each in GENERATIONS)
    target_names = (CUDA, *ARCHITECTURES)

    def target(self, name: str) -> Target:
        if name != CUDA:
            return Target(CUDA, (name,))
        known = find_cuda_compiler().architectures
        return Target(CUDA, tuple(variant for variant in self.variants if variant in known))

    def check(self, target: Target, quantization: str) -> None:
        if quantization == "f32":
            raise GorgonError("f32 runs only on the CPU; for a GPU, choose f16, q8 or q4")
        if not target.variants or not all(map(find_architecture, target.variants)):
            wanted = ", ".join(target.variants) or "none"
            raise GorgonError(f"{CUDA} has the instruction sets {', '.join(ARCHITECTURES)}, not {wanted}")

    def check_tools(self, target: Target) -> None:
        find_cuda_compiler(target.toolchain_version)

    def schedules(self, build: VariantBuild) -> "Schedules":
        from gorgon.tir_kernels.cuda.schedules import CudaSchedules

        return CudaSchedules(_architecture(build), build.capacity)

    def lowering(self, build: VariantBuild) -> Any:
        from gorgon.compiler.backends.cuda.launches import lower_to_launches

        return lower_to_launches(build.capacity)

    def generate(self, module: Any, build: VariantBuild) -> None:
        from gorgon.compiler.backends.cuda.library import add_variant

        compiler = find_cuda_compiler(build.request.target.toolchain_version)
        add_variant(module, _architecture(build), compiler, build.folder / BACKENDS[CUDA], build.name, build.dump)

    def link(self, request: "LibraryRequest", folder: Path) -> None:
        """Each variant has added itself to the one archive."""


def _architecture(build: VariantBuild) -> Architecture:
    architecture = find_architecture(build.variant, build.request.target.card)
    assert architecture, "the request has checked its variants"
    return architecture


BACKEND = CudaBackend()
