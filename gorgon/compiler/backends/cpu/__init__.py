"""Compiles for CPUs: LLVM makes an object per instruction set, and a C compiler links them with the thread pool."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from gorgon.compiler.backends.base import Backend, VariantBuild
from gorgon.compiler.backends.cpu import toolchain
from gorgon.compiler.backends.cpu.platforms import HOST, PLATFORMS, find_platform
from gorgon.errors import GorgonError
from gorgon.formats.backends import BACKENDS, CPU, Target
from gorgon.support.host import ISA_FEATURES, default_isa

if TYPE_CHECKING:
    from gorgon.compiler.request import LibraryRequest
    from gorgon.tir_kernels.schedules import Schedules

_LINKED_PLATFORMS = tuple(name for name, platform in PLATFORMS.items() if platform.linked)


class CpuBackend(Backend):
    max_rows = 256
    embeddable = True
    variants = HOST.runnable_variants
    target_names = (*_LINKED_PLATFORMS, *variants)

    def target(self, name: str) -> Target:
        if name == HOST.name:
            return Target(CPU, (default_isa(),))
        return PLATFORMS[name].target if name in PLATFORMS else Target(CPU, (name,))

    def check(self, target: Target, quantization: str) -> None:
        offered = find_platform(target.platform).runnable_variants
        if not target.variants or len(set(target.variants) & set(offered)) < len(target.variants):
            wanted = ", ".join(target.variants) or "none"
            raise GorgonError(f"{target.platform} has the instruction sets {', '.join(offered)}, not {wanted}")

    def check_tools(self, target: Target) -> None:
        platform = find_platform(target.platform)
        if platform.linked:
            toolchain.check_linker(platform)

    def required_features(self, variant: str) -> tuple[str, ...]:
        return ISA_FEATURES[variant]

    def schedules(self, build: VariantBuild) -> "Schedules":
        from gorgon.tir_kernels.cpu.isa import ISAS
        from gorgon.tir_kernels.cpu.schedules import CpuSchedules

        return CpuSchedules(ISAS[build.variant], build.capacity)

    def lowering(self, build: VariantBuild) -> Any:
        from gorgon.compiler.backends.cpu.driver import lower_to_driver

        return lower_to_driver(build.tensor_names, build.request.symbol_prefix, build.variant)

    def generate(self, module: Any, build: VariantBuild) -> None:
        from gorgon.compiler.backends.cpu.codegen import llvm_source, write_object

        platform = find_platform(build.request.target.platform)
        source = llvm_source(module, platform, build.variant)
        build.dump.text("model.ll", source)
        write_object(source, build.folder / platform.object_file(build.name))

    def link(self, request: "LibraryRequest", folder: Path) -> None:
        platform = find_platform(request.target.platform)
        if not platform.linked:
            return
        objects = sorted(folder.glob(platform.object_file("*")))
        toolchain.link(objects, folder / BACKENDS[CPU], platform)
        if not request.keep_objects:
            for path in objects:
                path.unlink()


BACKEND = CpuBackend()
