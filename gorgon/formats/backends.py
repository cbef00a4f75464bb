"""The registry of back ends, which the compiler and the runtime share.

A back end called NAME is the packages `gorgon.compiler.backends.NAME` and `gorgon.runtime.backends.NAME`, each of
which is imported when it is first needed. A manifest names the back end that its library is for.
"""

from dataclasses import dataclass

CPU = "cpu"

# Each back end with the file that holds a model's code. `device="auto"` tries them in this order.
BACKENDS = {
    "cuda": "model.cuda",
    CPU: "model.so",
}


@dataclass(frozen=True)
class Card:
    """The limits of one GPU, from which its kernels' tilings are chosen."""

    multiprocessors: int
    shared_bytes: int  # of one block
    shared_bytes_per_multiprocessor: int


@dataclass(frozen=True)
class Target:
    """What a library is compiled for."""

    backend: str
    variants: tuple[str, ...]  # instruction sets or GPU generations, best first
    platform: str = "host"  # the operating system and architecture, where the code depends on them
    toolchain_version: int | None = None  # of the back end's compiler: the newest whose code the device can load
    card: Card | None = None  # if the code is for that very GPU, and not for a typical one of each variant
