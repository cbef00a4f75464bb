"""The embedded runtime's text code, compiled for this machine and called through ctypes."""

import ctypes
import math
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int32, c_size_t, c_void_p
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from gorgon.compiler.backends.cpu.toolchain import find_c_compiler
from gorgon.errors import GorgonError
from gorgon.packaging.apps.text_export.vocabulary import DEFAULT_NAMES
from gorgon.support.full_disk import check_tool_output, temporary_folder, tool_environment
from gorgon.support.sources import PACKAGE_FOLDER

SOURCE_FOLDER = PACKAGE_FOLDER / "runtime" / "native" / "text"
_ERROR_BYTES = 256
_TM_INTS = 16  # struct tm starts with nine ints everywhere; some systems add more fields


class _Span(ctypes.Structure):
    _fields_ = (("bytes", POINTER(ctypes.c_char)), ("size", c_size_t))


class _Ids(ctypes.Structure):
    _fields_ = (("ids", POINTER(c_int32)), ("count", c_size_t))


class _Defaults(ctypes.Structure):
    _fields_ = tuple((name, c_double) for name in DEFAULT_NAMES)


# Each function's result, then its parameters.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "open": (c_void_p, c_void_p, c_size_t, c_char_p),
    "close": (None, c_void_p),
    "size": (c_int32, c_void_p),
    "stop_ids": (POINTER(c_int32), c_void_p, POINTER(c_size_t)),
    "defaults": (_Defaults, c_void_p),
    "has_chat": (c_bool, c_void_p),
    "encode": (c_bool, c_void_p, _Span, POINTER(_Ids), c_char_p),
    "encode_chat": (c_bool, c_void_p, c_void_p, c_size_t, c_void_p, POINTER(_Ids), c_char_p),
    "stream_open": (c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, c_char_p),
    "stream_close": (None, c_void_p),
    "stream_push": (_Span, c_void_p, c_int32),
    "stream_finish": (_Span, c_void_p),
    "stream_stopped": (c_bool, c_void_p),
}


class NativeText:
    """A table opened by the C code, with the methods of the Python engine's `Tokenizer`."""

    def __init__(self, table: bytes) -> None:
        library = _library()
        self._library = library
        self._table = ctypes.create_string_buffer(table, len(table))
        self._handle = _checked(library.gorgon_text_open, self._table, len(table))
        weakref.finalize(self, library.gorgon_text_close, self._handle)
        self.size: int = library.gorgon_text_size(self._handle)
        self.has_chat: bool = library.gorgon_text_has_chat(self._handle)
        count = c_size_t()
        self.stop_ids = frozenset(library.gorgon_text_stop_ids(self._handle, count)[: count.value])
        defaults = library.gorgon_text_defaults(self._handle)
        values = {name: getattr(defaults, name) for name in DEFAULT_NAMES}
        self.generation_defaults = {name: value for name, value in values.items() if not math.isnan(value)}

    def encode(self, text: str | bytes) -> list[int]:
        return self._ids(self._library.gorgon_text_encode, _span(text))

    def encode_chat(self, messages: Sequence[Mapping[str, str]], now: datetime | None = None) -> list[int]:
        spans = _spans([message[key] for message in messages for key in ("role", "content")])
        return self._ids(self._library.gorgon_text_encode_chat, spans, len(messages), now and _broken_down(now))

    def stream(
        self, ids: Sequence[int], prompt: Sequence[int] = (), stop: Sequence[str] = ()
    ) -> list[tuple[str, bool]]:
        """Returns the text that each token releases, and then the end, each with whether a stop string has appeared."""
        library = self._library
        prompt_ids = (c_int32 * len(prompt))(*prompt)
        stream = _checked(
            library.gorgon_text_stream_open, self._handle, prompt_ids, len(prompt), _spans(stop), len(stop)
        )

        def step(span: _Span) -> tuple[str, bool]:
            return span.bytes[: span.size].decode(), library.gorgon_text_stream_stopped(stream)

        try:
            steps = [step(library.gorgon_text_stream_push(stream, token_id)) for token_id in ids]
            return [*steps, step(library.gorgon_text_stream_finish(stream))]
        finally:
            library.gorgon_text_stream_close(stream)

    def _ids(self, function: Any, *arguments: Any) -> list[int]:
        result = _Ids()
        _checked(function, self._handle, *arguments, result)
        ids = result.ids[: result.count]
        self._library.free_ids(result.ids)
        return ids


def _checked(function: Any, *arguments: Any) -> Any:
    error = ctypes.create_string_buffer(_ERROR_BYTES)
    if result := function(*arguments, error):
        return result
    raise GorgonError(error.value.decode())


def _span(text: str | bytes) -> _Span:
    data = text.encode() if isinstance(text, str) else text
    return _Span(ctypes.create_string_buffer(data, len(data)), len(data))


def _spans(texts: Sequence[str]) -> "ctypes.Array[_Span]":
    return (_Span * len(texts))(*map(_span, texts))


def _broken_down(now: datetime) -> "ctypes.Array[c_int]":
    """Returns the time as C's `struct tm`."""
    fields = now.second, now.minute, now.hour, now.day, now.month - 1, now.year - 1900, now.isoweekday() % 7
    return (c_int * _TM_INTS)(*fields)


@cache
def _library() -> ctypes.CDLL:
    with temporary_folder("gorgon-text-") as folder:
        # One unit compiles faster than many. Ids must be freed by the C library that allocated them.
        unit = Path(folder, "text.c")
        path = Path(folder, "text.dll" if sys.platform == "win32" else "text.so")
        includes = "".join(f'#include "{source.name}"\n' for source in sorted(SOURCE_FOLDER.glob("*.c")))
        unit.write_text(includes + "void free_ids(void *memory) { free(memory); }\n")
        flags = ["-O1", "-std=c11", "-D_POSIX_C_SOURCE=200809L", "-shared", "-fPIC", f"-I{SOURCE_FOLDER}"]
        command = [*find_c_compiler(), *flags, str(unit), "-o", str(path)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=tool_environment())
        if result.returncode:
            check_tool_output(result.stderr)
            cause = " ".join(result.stderr.split())[-300:]
            raise GorgonError(f"{command[0]} could not compile the tokenizer's check: {cause}; check the C compiler")
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise GorgonError(
                f"cannot load the tokenizer's check: {error}; set CC to a compiler for this machine, "
                "and TMPDIR to a folder that may hold programs"
            ) from error
    for name, (returned, *parameters) in _SIGNATURES.items():
        function = getattr(library, f"gorgon_text_{name}")
        function.restype = returned
        function.argtypes = parameters
    library.free_ids.restype = None
    return library
