"""`gorgon compile`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from gorgon.cli.flags import Draft, Model, Quantization, Speculation

_TARGET_HELP = (
    "host; linux-x86_64 or linux-aarch64, which hold a variant for each kind of CPU; "
    "one instruction set of this machine's architecture, such as avx2 or neon; "
    "cuda, for every NVIDIA GPU from sm_80 on; or one generation of those, such as sm_90."
)


def compile_bundle(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", help="The bundle's folder.")],
    target: Annotated[str, Option(help=_TARGET_HELP)] = "host",
    library_only: Annotated[bool, Option("--library-only", help="Compile from the config; add no weights.")] = False,
    quantization: Quantization = "auto",
    speculation: Speculation = "auto",
    draft: Draft = None,
) -> None:
    """Compile a model into a bundle that runs without the compiler or the network."""
    from gorgon.compiler.backends.cpu.platforms import CUDA, find_target
    from gorgon.compiler.backends.cpu.toolchain import find_linker
    from gorgon.compiler.backends.cuda.toolchain import find_cuda_compiler
    from gorgon.packaging.bundle import write_bundle
    from gorgon.packaging.jit.build import Plan

    platform, isas = find_target(target)
    find_cuda_compiler() if platform is CUDA else find_linker(platform)  # before any weights are downloaded
    plan = Plan.make(model, quantization, speculation, draft, "portable", weights=not library_only)
    request = (
        plan.request.for_gpu(isas) if platform is CUDA else replace(plan.request, isas=isas, platform=platform.name)
    )
    write_bundle(replace(plan, request=request), output, library_only)
    print(f"Wrote {output}")
