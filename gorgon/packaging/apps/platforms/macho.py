"""Apple's containers for object files, written without Xcode: static archives, and files for several architectures."""

import struct
from collections.abc import Sequence
from itertools import accumulate

_ARCHIVE_MAGIC = b"!<arch>\n"
_HEADER_BYTES = 60
_FAT_MAGIC = 0xCAFEBABE
_FAT_ALIGNMENT_BITS = 14
_CPU_TYPES = {"aarch64": (0x0100000C, 0), "x86_64": (0x01000007, 3)}  # and subtypes


def archive(members: Sequence[tuple[str, bytes, Sequence[str]]]) -> bytes:
    """Returns a BSD archive, with the table of contents that Apple's linker requires.

    Each member is its name, its content and the C symbols that it defines.
    """
    symbols = []  # each with the index of its member
    for index, (_, _, names) in enumerate(members):
        symbols += [(f"_{name}\0".encode(), index) for name in names]
    strings = _padded(b"".join(symbol for symbol, _ in symbols), 8)
    bodies = [_member(name, content) for name, content, _ in members]

    def contents(first_offset: int) -> bytes:
        offsets = list(accumulate(map(len, bodies), initial=first_offset))
        starts = accumulate((len(symbol) for symbol, _ in symbols), initial=0)
        rows = b"".join(struct.pack("<II", at, offsets[index]) for at, (_, index) in zip(starts, symbols, strict=False))
        return _member("__.SYMDEF", struct.pack("<I", len(rows)) + rows + struct.pack("<I", len(strings)) + strings)

    # The table's size does not depend on the offsets in it.
    first_offset = len(_ARCHIVE_MAGIC) + len(contents(0))
    return b"".join([_ARCHIVE_MAGIC, contents(first_offset), *bodies])


def universal(slices: dict[str, bytes]) -> bytes:
    """Joins an object or archive for each architecture, as lipo does."""
    if len(slices) == 1:
        return next(iter(slices.values()))
    alignment = 1 << _FAT_ALIGNMENT_BITS
    header = struct.pack(">II", _FAT_MAGIC, len(slices))
    body = b""
    for architecture, content in slices.items():
        body = _padded(body, alignment)
        place = alignment + len(body), len(content), _FAT_ALIGNMENT_BITS
        header += struct.pack(">5I", *_CPU_TYPES[architecture], *place)
        body += content
    return _padded(header, alignment) + body


def _member(name: str, content: bytes) -> bytes:
    # The name follows the header, and its padding puts the content on a multiple of 8 bytes.
    label = name.encode() + bytes(-(_HEADER_BYTES + len(name)) % 8)
    body = label + _padded(content, 8)
    # The header's fields are the name's length, the time, the owner, the group, the mode and the size.
    return f"{f'#1/{len(label)}':<16}{0:<12}{0:<6}{0:<6}{644:<8}{len(body):<10}`\n".encode() + body


def _padded(data: bytes, multiple: int) -> bytes:
    return data + bytes(-len(data) % multiple)
