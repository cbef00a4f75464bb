"""Several drafters against one run of plain decoding. "random" is the shipped heads with their weights shuffled."""

import argparse
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from gorgon import Engine
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.cli.chat import DEFAULT_MODEL
from gorgon.evaluation.prompts import read_prompts
from gorgon.evaluation.speed import compare, render
from gorgon.packaging.jit.heads import find_drafter


def write_random_heads(model: str, folder: Path) -> None:
    found = find_drafter(Checkpoint.open(model), "auto", None)
    if found is None:
        raise SystemExit(f"{model} has no heads to shuffle")
    heads, generator = found[0], np.random.default_rng(0)
    tensors = {name: heads.read(name) for name in heads.shapes}
    for values in tensors.values():
        if values.ndim == 2:
            generator.shuffle(values.reshape(-1))
    save_file(tensors, folder / "model.safetensors")
    shutil.copy(heads.folder / "config.json", folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--per-category", type=int, default=2)
    parser.add_argument("--quantization", default="q8")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--drafters", nargs="+", default=["auto", "medusa", "random"])
    arguments = parser.parse_args()
    with ExitStack() as stack:

        def load(drafter: str) -> Engine:
            folder = None
            if drafter == "random":
                drafter, folder = "auto", Path(stack.enter_context(tempfile.TemporaryDirectory()))
                write_random_heads(arguments.model, folder)
            return stack.enter_context(Engine(arguments.model, arguments.quantization, drafter, folder))

        prompts = read_prompts(arguments.prompts, arguments.per_category)
        engines = [load(drafter) for drafter in arguments.drafters]
        reports = compare(load("off"), engines, prompts, {"temperature": arguments.temperature})
    for drafter, report in zip(arguments.drafters, reports, strict=True):
        print(f"== {drafter}\n{render(report)}\n")


if __name__ == "__main__":
    main()
