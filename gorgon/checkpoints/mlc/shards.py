"""The arrays in the binary shards that a tensor-cache.json lists."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.tensor_file import raw_dtype
from gorgon.support.files import LFS_POINTER, lfs_pointer, read_json, unreadable

_DTYPES = ("uint32", "float16", "bfloat16", "float32")


@dataclass(frozen=True)
class StoredArray:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, index: Any) -> np.ndarray:
        """Returns `array[index]`, with floats as float32. The file is unmapped at once, so memory does not build up."""
        try:
            values = np.array(np.memmap(self.path, raw_dtype(self.dtype), "r", self.offset, self.shape)[index])
        except OSError as error:
            raise unreadable(self.path, error) from error
        except ValueError as error:
            raise GorgonError(f"{self.path} was cut short while it was being read; download it again") from error
        if self.dtype == "bfloat16":
            return np.asarray(np.left_shift(values, 16, dtype=np.uint32)).view(np.float32)
        return values if self.dtype == "uint32" else values.astype(np.float32)


def read_index(index: Path) -> dict[str, StoredArray]:
    """Returns the arrays that an index lists, and checks each shard's size. The caller checks the shards' names."""
    arrays = {}
    try:
        for shard in read_json(index)["records"]:
            path = index.parent / shard["dataPath"]
            _check_size(path, shard["nbytes"])
            for record in shard["records"]:
                name, dtype, shape, offset = (record[key] for key in ("name", "dtype", "shape", "byteOffset"))
                if dtype not in _DTYPES:
                    raise GorgonError(f"{index} stores {name!r} as {dtype!r}, which is not supported; use q4f16_1")
                if dtype == "float32" and record["format"] == "f32-to-bf16":
                    dtype = "bfloat16"
                size = math.prod(shape) * raw_dtype(dtype).itemsize
                whole = all(type(number) is int and number > 0 for number in (*shape, offset + 1))
                if not (whole and shape and size == record["nbytes"] and offset + size <= shard["nbytes"]):
                    raise ValueError(name)
                arrays[str(name)] = StoredArray(path, offset, dtype, tuple(shape))
    except (LookupError, TypeError, ValueError) as error:
        raise GorgonError(f"{index} is damaged at {error}; download it again") from error
    return arrays


def _check_size(path: Path, expected: int) -> None:
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER.encode():
                raise lfs_pointer(path)
        size = path.stat().st_size
    except OSError as error:
        raise unreadable(path, error) from error
    if size != expected:
        raise GorgonError(f"{path} has {size:,} bytes where its index says {expected:,}; download it again")
