"""The file of what the learned drafter knows: the entries of the state's tensor `learned` that are in use.

All numbers are little-endian and 32 bits wide. After the magic come the format's version, the size of the model's
vocabulary, the number of entries in the tensor and the number in the file. Each of those is its index and its words.
"""

import struct
from pathlib import Path

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.state import LEARNED_WORDS
from gorgon.support.files import unreadable, write_atomically

LEARNED_FILE = "learned.bin"  # in a bundle
LEARNED_VERSION = 1

_MAGIC = b"GORGONLD"
_HEADER = struct.Struct("<8s4I")
_RECORD = np.dtype([("index", "<u4"), ("words", "<i4", LEARNED_WORDS)])


def read_learned(path: Path, vocabulary: int, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the whole tensor, for a library with that vocabulary and that shape of it."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
    if len(content) < _HEADER.size or not content.startswith(_MAGIC):
        raise GorgonError(f"{path} is no file of the learned drafter; name another")
    _, version, own_vocabulary, entry_count, record_count = _HEADER.unpack_from(content)
    if version != LEARNED_VERSION:
        raise GorgonError(
            f"{path} has format version {version} and this Gorgon reads {LEARNED_VERSION}; upgrade Gorgon"
        )
    tensor = np.zeros(shape, np.int32)
    entries = tensor.reshape(-1, LEARNED_WORDS)
    if (own_vocabulary, entry_count) != (vocabulary, len(entries)):
        raise GorgonError(f"{path} was learnt from a model with another vocabulary; name another file")
    damaged = GorgonError(f"{path} is damaged; delete it, or name another file")
    if len(content) != _HEADER.size + record_count * _RECORD.itemsize:
        raise damaged
    records = np.frombuffer(content, _RECORD, offset=_HEADER.size)
    if (records["index"] >= len(entries)).any():
        raise damaged
    entries[records["index"]] = records["words"]
    return tensor


def write_learned(path: Path, vocabulary: int, tensor: np.ndarray, private: bool) -> None:
    """Replaces the file in one step. Only its owner may read one that is `private`."""
    entries = tensor.reshape(-1, LEARNED_WORDS)
    used = np.flatnonzero(entries.any(axis=1))
    records = np.empty(len(used), _RECORD)
    records["index"] = used
    records["words"] = entries[used]
    header = _HEADER.pack(_MAGIC, LEARNED_VERSION, vocabulary, len(entries), len(records))
    write_atomically(path, header + records.tobytes(), private)
