"""What a back end implements: a `Device` to load a model on, and the loaded `Library`."""

import contextlib
import ctypes
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.backends import Target
from gorgon.formats.bundle import ModelFiles
from gorgon.formats.manifest import Manifest
from gorgon.formats.state import SCHEMA
from gorgon.runtime.encoding import EncoderPass
from gorgon.runtime.host_array import HostArray
from gorgon.runtime.scheduling.memory import MemoryPlan, MemoryPolicy
from gorgon.runtime.state_view import StateView


class DeviceAbsent(GorgonError):
    """The machine has no such device at all, so `device="auto"` passes over it without a warning."""


class Device(ABC):
    """The hardware that a back end runs libraries on."""

    backend: ClassVar[str]  # its name in the registry
    kind: ClassVar[str]  # what messages call such hardware, such as "GPU"
    compile_target: ClassVar[str]  # the `--target` with which `gorgon compile` makes a bundle for it
    reserves_memory: ClassVar[bool]  # a library takes all its planned memory at load, not as it is touched
    name: str  # of this very device

    @classmethod
    @abstractmethod
    def probe(cls) -> Self:
        """Finds the device. Raises `DeviceAbsent` if there is none, and another `GorgonError` if it is unusable."""

    @classmethod
    def is_installed(cls) -> bool:
        """Returns whether the machine seems to have such a device, without the cost of opening it."""
        return True

    @abstractmethod
    def target(self, variants: Sequence[str]) -> Target:
        """Returns what to compile for this device, given the variants that the back end's compiler offers."""

    @abstractmethod
    def free_memory(self) -> int:
        """Returns the bytes that are free now."""

    @abstractmethod
    def memory_policy(self, budget: int | None) -> MemoryPolicy:
        """Returns how much memory a model may take. `budget` is the user's `max_memory`."""

    @abstractmethod
    def load(self, files: ModelFiles, memory: MemoryPlan, threads: int | None) -> "Library":
        """Loads the best variant of the library that this device runs, and allocates its tensors."""

    def describe(self, memory: MemoryPlan) -> str:
        """Returns the words with which the user is told where the model runs."""
        return self.name


class KernelTime(ctypes.Structure):
    """The time spent in one kernel. It has the layout of GorgonKernelTime in thread_pool.h."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("calls", ctypes.c_int64),
        ("rows", ctypes.c_int64),
        ("seconds", ctypes.c_double),
    )


class Layout(NamedTuple):
    """The size of a forward pass, as `row_count` and `output_count` give it."""

    rows: int
    outputs: int


class LoadedEncoder(ABC):
    """A library's encoder, with its weights and its memory."""

    @abstractmethod
    def run(self, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> np.ndarray:
        """Takes the first rows of each input, and returns a copy of the result's."""

    def close(self) -> None:  # noqa: B027 - a CPU's memory goes with its last reference
        """Frees its memory."""


class Library(ABC):
    """A model's code and tensors, loaded on a device. Calls, reads and writes take effect in the order given."""

    device: str  # the back end's name
    asynchronous = False  # whether it works while the host goes on
    # A host that knows what the calls that it makes next will find laid out says so here, which saves them a wait.
    known_layout: Layout | None = None
    manifest: Manifest
    isa: str  # the variant in use
    state: StateView
    threads: int | None = None  # of its pool, if it computes on the CPU
    turn: contextlib.AbstractContextManager[None] = contextlib.nullcontext()  # held for each step
    encoder_refusal = ""  # why the encoder may not be loaded, such as a lack of memory
    _encoder: LoadedEncoder | None = None

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.manifest = files.manifest
        self._encoder_lock = threading.Lock()

    @abstractmethod
    def __getitem__(self, name: str) -> HostArray:
        """Returns a tensor of the role "state", such as the model's "logits". The loop's own are in `state`."""

    @abstractmethod
    def call(self, entry_point: str, sequences: int, level: int = 0) -> Callable[[], float] | None:
        """Runs an entry point on the first `sequences` batch entries, and on the rows that were last laid out.

        An asynchronous device only starts it, and returns a function that waits for it and gives its seconds.
        """

    def queue(self, entry_point: str, sequences: int, level: int = 0) -> None:
        """Does as `call`, but untimed. An asynchronous device may hold it back, to start it with the calls after it."""
        self.call(entry_point, sequences, level)

    def encode(self, batch: EncoderPass) -> np.ndarray:
        """Runs the encoder, and returns float32 [outputs, width]. No other entry point may be running."""
        assert self.manifest.encoder, "the caller has checked that there is one"
        return self.load_encoder().run(batch.arrays(self.manifest.encoder), batch.sizes)

    def load_encoder(self) -> LoadedEncoder:
        """Gives the encoder its weights and its memory, the first time. Any thread may call this during a step."""
        with self._encoder_lock:
            if self._encoder is None:
                if self.encoder_refusal:
                    raise GorgonError(self.encoder_refusal)
                self._encoder = self._open_encoder()
            return self._encoder

    @property
    def encoder_is_loaded(self) -> bool:
        return self._encoder is not None

    def close_encoder(self) -> None:
        """Frees the encoder, once any thread that is loading it has finished. It cannot be loaded again."""
        with self._encoder_lock:
            if self._encoder:
                self._encoder.close()
            self._encoder = None
            self.encoder_refusal = "the engine is closed; make another"

    def _open_encoder(self) -> LoadedEncoder:
        raise GorgonError(f"the back end {self.device} runs no encoders; use the CPU")

    def check_files(self) -> None:  # noqa: B027 - a device with its own memory has copied them
        """Raises `FileOverwritten` if the files that it runs from have changed."""

    def flush(self) -> None:  # noqa: B027 - only an asynchronous device holds calls back
        """Starts the calls that were held back."""

    def fetch_results(self, sequences: int, logprobs: bool) -> Callable[[], StateView]:
        """Returns a function that waits for the calls so far, and gives the new tokens of that many batch entries.

        It gives their counts and sources too, and with `logprobs` their log-probabilities. On an asynchronous device,
        later calls do not change what it gives.
        """
        return lambda: self.state

    def prepare(self, entry_points: Sequence[str], sequences: int, layout: Layout) -> None:  # noqa: B027
        """Does now what would delay the first time that these calls are queued in a row. It runs none of them."""

    @abstractmethod
    def time_kernels(self, on: bool) -> list[KernelTime]:
        """Returns the kernels' times so far, then starts again from zero or stops. No entry point may be running."""

    @abstractmethod
    def copy_state(self, source: int, target: int) -> None:
        """Copies one block of recurrent state to another."""

    @abstractmethod
    def close(self) -> None:
        """Frees the memory and the threads. It may be called more than once."""

    def bind_state(self) -> None:
        """Fills `state`, once the tensors exist. A tensor of a capability that the library lacks is None."""
        present = {spec.name for spec in self.manifest.tensors if spec.role == "state"}
        self.state = StateView()
        for tensor in SCHEMA if self.manifest.generates else ():
            if tensor.capability and tensor.capability not in self.manifest.capabilities:
                setattr(self.state, tensor.name, None)
            elif tensor.name in present:
                setattr(self.state, tensor.name, self[tensor.name])
            else:
                raise GorgonError(
                    f"the manifest is damaged ({tensor.name}); make the bundle again with `gorgon compile`"
                )

    def unbind_state(self) -> None:
        """Empties `state`, so that whoever still holds the view cannot reach freed memory or keep any alive."""
        vars(self.state).clear()
