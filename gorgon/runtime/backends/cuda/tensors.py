"""A library's tensors in a GPU's memory, and how the host reads and writes the loop's state there.

The many small settings go up in one copy before a call, and the few counts and tokens that every step needs come down
in one copy after it. Anything else moves only when, and only as far as, it is indexed.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gorgon.formats.manifest import POOLED, Role, TensorSpec
from gorgon.runtime.backends.cpu.library import checked_weight, tensor_bytes
from gorgon.runtime.backends.cuda.stream import Stream

_REPORTS = {
    "row_count",
    "output_count",
    "beam_mass",
    "draft_gain",
    "accepted_count",
    "accepted_tokens",
    "accepted_sources",
}
_LARGEST_SETTING = 10_000
_ALIGNMENT = 128


class DeviceArray:
    """Takes indices that select one run of memory."""

    def __init__(self, stream: Stream, address: int, spec: TensorSpec, written: bool) -> None:
        self._stream, self._address, self._written, self.shape = stream, address, written, spec.shape
        self._copy = np.zeros(spec.shape, spec.dtype)  # takes memory only where it is touched
        self._start = self._copy.ctypes.data

    def __getitem__(self, index: Any) -> np.ndarray:
        run = self._run(index)
        if self._written and run.size:
            with self._stream.gpu.current():
                self._stream.download(run, self._address + run.ctypes.data - self._start)
        return run.copy()[()]

    def __setitem__(self, index: Any, values: Any) -> None:
        run = self._run(index)
        before = None if self._written else run.tobytes()
        run[...] = values
        if run.size and before != run.tobytes():
            with self._stream.gpu.current():
                self._stream.upload(self._address + run.ctypes.data - self._start, run)

    def _run(self, index: Any) -> np.ndarray:
        run = self._copy[(*index, ...) if isinstance(index, tuple) else (index, ...)]
        if not run.flags.c_contiguous:
            raise IndexError(f"{index} does not select one run of a GPU's tensor")
        return run


class _Block:
    """Tensors that lie together, on the GPU and on the host."""

    def __init__(self, stream: Stream, specs: Sequence[TensorSpec], pinned: bool) -> None:
        starts = np.cumsum([0, *(-(-tensor_bytes(spec) // _ALIGNMENT) * _ALIGNMENT for spec in specs)]).tolist()
        self.memory = stream.pinned(starts[-1]) if pinned else np.zeros(starts[-1], np.uint8)
        self.address = stream.allocate(starts[-1])
        self.addresses = {spec.name: self.address + start for spec, start in zip(specs, starts, strict=False)}
        self.arrays = {
            spec.name: self.memory[start : start + tensor_bytes(spec)].view(spec.dtype).reshape(spec.shape)
            for spec, start in zip(specs, starts, strict=False)
        }


class Tensors:
    def __init__(
        self,
        stream: Stream,
        specs: Sequence[TensorSpec],
        weights: Mapping[str, np.ndarray],
        units: Mapping[Role, int],
        written: Collection[str],
    ) -> None:
        """`written` names those that any entry point writes."""
        self._stream, state = stream, [spec for spec in specs if spec.role == "state"]
        settings = [spec for spec in state if spec.name not in written]
        self._settings = _Block(stream, [spec for spec in settings if tensor_bytes(spec) <= _LARGEST_SETTING], False)
        reports = [spec for spec in state if spec.name in _REPORTS and spec.name in written]
        self._reports = _Block(stream, reports, pinned=True)
        self._unsent, self._stale = False, set(_REPORTS)
        self.addresses = {**self._settings.addresses, **self._reports.addresses}
        self._others: dict[str, DeviceArray] = {}
        for spec in (spec for spec in specs if spec.name not in self.addresses):
            size = tensor_bytes(spec) * (units.get(spec.role, 1) if spec.role in POOLED else 1)
            address = self.addresses[spec.name] = stream.allocate(size, zeroed=spec.role != "weight")
            if spec.role == "weight":
                stream.upload(address, checked_weight(spec, weights))
            elif spec.role == "state":
                self._others[spec.name] = DeviceArray(stream, address, spec, spec.name in written)

    def __getitem__(self, name: str) -> np.ndarray | DeviceArray:
        """An array is good only until the next call."""
        if name in self._settings.arrays:
            self._unsent = True
            return self._settings.arrays[name]
        return self._report(name).copy() if name in self._reports.arrays else self._others[name]

    def count(self, name: str) -> int:
        return self._report(name).item()

    def prepare_call(self, writes: frozenset[str]) -> None:
        if self._unsent:
            self._stream.upload(self._settings.address, self._settings.memory)
        self._unsent = False
        self._stale |= writes & _REPORTS

    def _report(self, name: str) -> np.ndarray:
        if name in self._stale:
            with self._stream.gpu.current():
                self._stream.download(self._reports.memory, self._reports.address)
            self._stale.clear()
        return self._reports.arrays[name]
