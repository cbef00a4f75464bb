"""Names TIR values after the Python variables that receive them, so that dumped IR reads like its kernel.

Finding a name takes a look at the caller's bytecode, which is too slow to do when nobody will read the result.
"""

import dis
import functools
import inspect
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType

_PLUMBING = {"contextlib", "gorgon.tir_kernels.dsl.builder", "gorgon.tir_kernels.dsl.arrays", __name__}
_VARIABLE_STORES = ("STORE_FAST", "STORE_DEREF")
_HANDOVERS = ("RETURN_VALUE", "YIELD_VALUE")

_enabled = ContextVar("named_values", default=False)


def mark_as_plumbing(module: str) -> None:
    """The values that this module makes are named by the kernel that asks for them."""
    _PLUMBING.add(module)


@contextmanager
def named_values() -> Iterator[None]:
    """Kernels that are built inside this get telling names. Their machine code is the same."""
    token = _enabled.set(True)
    try:
        yield
    finally:
        _enabled.reset(token)


def receiver_name() -> str | None:
    """Returns the variable that the kernel's current call is assigned to, or else the calling function's name."""
    frame = inspect.currentframe() if _enabled.get() else None
    while frame:
        if frame.f_globals["__name__"] not in _PLUMBING:
            offsets, instructions = _disassemble(frame.f_code)
            position = bisect_right(offsets, frame.f_lasti)
            following = instructions[position : position + 2]
            name = _stored_name(following) or frame.f_code.co_name
            is_anonymous = name.startswith("<")  # a comprehension or a lambda
            if following[0].opname not in _HANDOVERS and not is_anonymous:
                return name.strip("_") or None
        frame = frame.f_back
    return None


@functools.cache
def _disassemble(code: CodeType) -> tuple[list[int], list[dis.Instruction]]:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    return [each.offset for each in instructions], instructions


def _stored_name(following: list[dis.Instruction]) -> str | None:
    first = following[0]
    if first.opname.startswith(_VARIABLE_STORES):
        # Python 3.13 joins a store and the next load or store into one instruction.
        return first.argval[0] if isinstance(first.argval, tuple) else first.argval
    return following[-1].argval if following[-1].opname == "STORE_ATTR" else None
