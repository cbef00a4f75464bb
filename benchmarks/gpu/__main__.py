"""Measures a GPU. `compile` needs TVM and no GPU; `run` needs a GPU, torch and Triton, and no TVM."""

import argparse
import importlib
from pathlib import Path

PARTS = ("decoding", "formats", "state_update", "sampler")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("compile", "run"))
    parser.add_argument("folder", type=Path, help="where the libraries go")
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--target", default="sm_90")
    arguments = parser.parse_args()
    for name in arguments.only or PARTS:
        part, folder = importlib.import_module(f"{__package__}.{name}"), arguments.folder / name
        part.compile_libraries(folder, arguments.target) if arguments.action == "compile" else part.run(folder)


if __name__ == "__main__":
    main()
