"""`gorgon compile`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from gorgon.cli.flags import Adapter, Draft, KvCache, Model, Quantization, Speculation
from gorgon.errors import GorgonError
from gorgon.support.files import expand_home

_TARGET_HELP = (
    "host; linux-x86_64 or linux-aarch64, which hold a variant for each kind of CPU; "
    "one instruction set of this machine's architecture, such as avx2 or neon; "
    "cuda, for every NVIDIA GPU from sm_80 on; or one generation of those, such as sm_90."
)
_DUMP_HELP = "Also write the module after each pass, and the generated source, to this folder."
_SKIP_HELP = "Leave out an optional pass, such as FuseAddNorm; may be repeated."


def compile_bundle(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", help="The bundle's folder.")],
    target: Annotated[str, Option(help=_TARGET_HELP)] = "host",
    library_only: Annotated[bool, Option("--library-only", help="Compile from the config; add no weights.")] = False,
    quantization: Quantization = "auto",
    speculation: Speculation = "auto",
    draft: Draft = None,
    dump_ir: Annotated[Path | None, Option(help=_DUMP_HELP, metavar="DIR")] = None,
    skip_pass: Annotated[list[str] | None, Option(help=_SKIP_HELP, metavar="NAME")] = None,
    adapter: Adapter = None,
    kv_cache: KvCache = "auto",
) -> None:
    """Compile a model into a bundle that runs without the compiler or the network."""
    from gorgon.compiler.backends import find_backend, find_target
    from gorgon.packaging.bundle import write_bundle
    from gorgon.packaging.jit.build import ModelBuild

    dump_folder = dump_ir and expand_home(dump_ir).resolve()
    if dump_folder and dump_folder.is_relative_to(expand_home(output).resolve()):
        raise GorgonError(f"--dump-ir lies in {output}, which will hold the bundle alone; choose a folder outside it")
    chosen = find_target(target)
    find_backend(chosen.backend).check_tools(chosen)  # before any weights are downloaded
    build = ModelBuild.make(
        model, quantization, speculation, draft, chosen, weights=not library_only, adapter=adapter, kv_cache=kv_cache
    )
    request = replace(build.request, skipped_passes=tuple(skip_pass or ()))
    write_bundle(replace(build, request=request), output, library_only, dump_folder)
    print(f"Wrote {output}")
