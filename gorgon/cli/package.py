"""`gorgon package`."""

from pathlib import Path
from typing import Annotated

from typer import Option


def package(
    package_config: Annotated[Path, Option(help="Names the device and the models.")] = Path("mlc-package-config.json"),
    output: Annotated[Path, Option("--output", "-o", help="The folder to write, or to replace.")] = Path("dist"),
    sdk: Annotated[bool, Option(help="Finish the build with the NDK, Xcode or MSVC, where one is found.")] = True,
) -> None:
    """Build the libraries, bundles and embedded runtime that an app links."""
    from gorgon.packaging.apps.package import build_package

    result = build_package(package_config, output, sdk)
    print(f"Wrote {output} for {result.device}")
    for model in result.models:
        manifest = model.manifest
        drafter = f" with {manifest.drafter.kind} drafting" if manifest.drafter else ""
        print(
            f"  {model.entry.model_id}: {manifest.quantization}{drafter}, {model.size_bytes / 1e6:,.1f} MB on disk, "
            f"{model.memory_bytes / 1e6:,.1f} MB of memory at its full context of {manifest.limits.context:,} tokens"
        )
    if result.remaining:
        print("What remains:")
    for number, step in enumerate(result.remaining, start=1):
        print(f"  {number}. {step}")
