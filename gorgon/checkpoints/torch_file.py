"""Reads the weight files that torch pickles."""

import zipfile
from pathlib import Path

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.tensor_file import TensorEntry, raw_dtype
from gorgon.support.files import LFS_POINTER, lfs_pointer, unreadable


class TorchFile:
    """A pickled state dict with the reading interface of TensorFile. Only tensors are unpickled, never code."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                if file.read(len(LFS_POINTER)) == LFS_POINTER.encode():
                    raise lfs_pointer(path)
        except OSError as error:
            raise unreadable(path, error) from error
        try:
            import torch
        except ImportError as error:
            raise GorgonError(f"reading {path} needs torch; run `pip install torch`, or use safetensors") from error

        self.entries: dict[str, TensorEntry] = {}
        self._arrays: dict[str, np.ndarray] = {}
        try:
            # torch cannot map files in its older, unzipped format.
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            for name, tensor in state.items():
                if torch.is_tensor(tensor):
                    stored = str(tensor.dtype).removeprefix("torch.")
                    self._arrays[name] = tensor.detach().view(getattr(torch, raw_dtype(stored).name)).numpy()
                    self.entries[name] = TensorEntry(stored, tuple(tensor.shape), 0, tensor.nbytes)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise GorgonError(
                f"{path} is damaged or holds more than plain tensors; download it again, or use safetensors"
            ) from error

    def read_raw(self, name: str, rows: slice | None = None) -> np.ndarray:
        return self._arrays[name][... if rows is None else rows].copy()

    def read_flat(self, name: str, start: int, count: int) -> np.ndarray:
        return self._arrays[name].flat[start : start + count]
