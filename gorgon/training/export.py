"""Writes trained heads to a folder, and puts them where `speculation="auto"` looks."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import save
from torch import Tensor

from gorgon.home import gorgon_home
from gorgon.training.heads import Heads, TorchMedusa

FORMAT_VERSION = 1


def stored(tensors: dict[str, Tensor], int8: bool) -> dict[str, Tensor]:
    """Returns the tensors as they are saved: matrices as float16, or as int8 with a scale per row.

    Vectors stay float32.
    """
    result = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        if tensor.ndim == 2 and int8:
            scale = tensor.abs().amax(1).clamp(min=1e-12) / torch.iinfo(torch.int8).max
            result[f"{name}_scale"] = scale
            result[name] = (tensor / scale[:, None]).round().to(torch.int8)
        else:
            result[name] = tensor.half() if tensor.ndim == 2 else tensor
    return result


def export(heads: Heads, token_map: Tensor, about: dict[str, Any], folder: Path, int8: bool) -> None:
    """Writes the heads' weights and config.json, which holds `about` under the key "gorgon"."""
    token_map = token_map.cpu()
    config = {**heads.config(len(token_map)), "base_model_name_or_path": about["base_model"]}
    config["gorgon"] = {"format_version": FORMAT_VERSION, **about}
    if isinstance(heads, TorchMedusa):
        # Not among the tensors, where TGI would not expect it.
        config["gorgon"]["token_map"] = token_map.tolist()
    # The config goes first and comes back last, so that a kill never leaves it beside other weights.
    for name in ("config.json", Heads.weights_file, TorchMedusa.weights_file):
        (folder / name).unlink(missing_ok=True)
    _write(folder / heads.weights_file, save(stored(heads.tensors(token_map), int8), {"format": "pt"}))
    _write(folder / "config.json", (json.dumps(config, indent=2) + "\n").encode())


def _write(path: Path, data: bytes) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(data)
    partial.replace(path)


def install(folder: Path, weights_file: str, fingerprint: str, kind: str) -> Path:
    """Copies the heads into Gorgon's home.

    Readers find the old heads, the new ones or for a moment none, but never a mixture.
    """
    target = gorgon_home() / "heads" / fingerprint / kind
    if target.resolve() == folder.resolve():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.parent / ".lock"), tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as staging:
        new = Path(staging) / "new"
        new.mkdir()
        for name in ("config.json", weights_file):
            shutil.copyfile(folder / name, new / name)
        if target.exists():
            target.rename(Path(staging) / "old")
        new.rename(target)
    return target
