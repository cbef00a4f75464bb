"""`gorgon compile`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gorgon.cli.flags import Draft, Model, Quantization, Speculation


def compile_bundle(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", help="The bundle's folder.")],
    target: Annotated[str, Option(help="host, or an instruction set: avx512_vnni, avx2 or portable.")] = "host",
    library_only: Annotated[bool, Option("--library-only", help="Compile from the config; add no weights.")] = False,
    quantization: Quantization = "auto",
    speculation: Speculation = "auto",
    draft: Draft = None,
) -> None:
    """Compile a model into a bundle that runs without the compiler or the network."""
    from gorgon.host import target_isa
    from gorgon.packaging.bundle import write_bundle
    from gorgon.packaging.jit import Plan

    plan = Plan.make(model, quantization, speculation, draft, target_isa(target), weights=not library_only)
    write_bundle(plan, output, library_only)
    print(f"Wrote {output}")
