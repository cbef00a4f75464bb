"""What the operators share: slots of state, intermediate states and trees."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from gorgon.errors import GorgonError
from gorgon.ops import compiled
from gorgon.ops.tensors import Tensor, check_writable, floats, integers
from gorgon.tir_kernels.cpu import strided_state
from gorgon.tir_kernels.cpu.strided_state import MAX_TREE_TOKENS, Layout
from gorgon.tir_kernels.ops.rules import MAX_D_STATE, Rule


@dataclass(frozen=True)
class States:
    """The arguments that say where states come from and go to. The first two names are the operator's own."""

    name: str
    indices_name: str
    state: np.ndarray
    indices: Tensor | None
    pad_slot_id: int
    frozen: bool  # disable_state_update
    trail: Tensor | None  # intermediate_states_buffer
    trail_indices: Tensor | None  # intermediate_state_indices
    parents: Tensor | None

    def update(
        self,
        rule: Rule,
        arrange: Callable[[np.ndarray], np.ndarray],
        batch: int,
        tokens: int,
        values: Mapping[str, np.ndarray],
        threads: int | None,
    ) -> np.ndarray:
        """Returns [batch, tokens, columns]. `arrange` views a state's last axes as [heads, width, d_state]."""
        if rule.d_state > MAX_D_STATE:
            raise GorgonError(f"{self.name} keeps {rule.d_state} values per channel; give at most {MAX_D_STATE}")
        slots = self._slots(self.indices_name, self.indices, batch)
        sources = _starts(self.name, self.state, self.indices_name, slots, written=not self.frozen)
        tensors = {
            **{name: np.require(array, np.float32, ["C", "A"]) for name, array in values.items()},
            "states": self.state,
            "sources": sources,
            "targets": np.full_like(sources, -1) if self.frozen else sources,
            "parents": self._parents(batch, tokens),
        }
        trail_layout = None
        if self.trail is not None:
            tensors["trail"], tensors["trail_targets"] = self._trail(slots, tokens)
            trail_layout = _layout(arrange(tensors["trail"]))
        elif self.trail_indices is not None:
            raise GorgonError("intermediate_state_indices is given alone; give intermediate_states_buffer too")
        kernel = compiled.load(strided_state.update, rule, _layout(arrange(self.state)), trail_layout, threads=threads)
        sizes = {"sequences": batch, "tokens": tokens, "nodes": tokens + 1, "rows": batch * tokens}
        return kernel(sizes, tensors)["result"].reshape(batch, tokens, rule.columns)

    def _slots(self, name: str, indices: Tensor | None, batch: int) -> np.ndarray:
        """Returns each sequence's slot, or -1 for padding."""
        if indices is None:
            return np.arange(batch, dtype=np.int64)
        slots = integers(name, indices, (batch,))
        padding = slots == self.pad_slot_id
        if (wrong := slots[(slots < 0) & ~padding]).size:
            raise GorgonError(f"{name} holds {wrong[0]}; give slots from 0 up, or pad_slot_id ({self.pad_slot_id})")
        return np.where(padding, -1, slots)

    def _trail(self, slots: np.ndarray, tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the buffer of intermediate states, and the element at which each token's state starts in it."""
        name = "intermediate_states_buffer"
        indices_name = self.indices_name
        trail = floats(name, self.trail)
        if trail.shape[2:] != self.state.shape[1:] or trail.shape[1] < tokens:
            each = ", ".join(map(str, self.state.shape[1:]))
            raise GorgonError(f"{name} has shape {list(trail.shape)}; give [slots, {tokens} or more, {each}]")
        if np.shares_memory(trail, self.state):
            raise GorgonError(f"{name} shares memory with {self.name}; give separate tensors")
        if self.trail_indices is not None:
            indices_name = "intermediate_state_indices"
            slots = np.where(slots < 0, -1, self._slots(indices_name, self.trail_indices, len(slots)))
        starts = _starts(name, trail, indices_name, slots, written=True)[:, None]
        return trail, np.where(starts < 0, -1, starts + np.arange(tokens) * (trail.strides[1] // trail.itemsize))

    def _parents(self, batch: int, tokens: int) -> np.ndarray:
        """Returns each node's parent as the kernel numbers them: node 0 is the initial state, and token t is t + 1."""
        nodes = np.zeros((batch, tokens + 1), np.int32)
        own = np.arange(tokens)
        if self.parents is None:
            nodes[:, 1:] = own
            return nodes
        parents = integers("parents", self.parents, (tokens,), (batch, tokens))
        if tokens > MAX_TREE_TOKENS:
            raise GorgonError(f"parents describes a tree of {tokens} tokens; give at most {MAX_TREE_TOKENS}")
        if (wrong := np.argwhere((parents < -1) | (parents >= own))).size:
            raise GorgonError(
                f"parents gives token {wrong[0][-1]} the parent {parents[tuple(wrong[0])]}; "
                "give an earlier token, or -1 for the initial state"
            )
        nodes[:, 1:] = parents + 1
        return nodes


def _starts(name: str, array: np.ndarray, indices_name: str, slots: np.ndarray, written: bool) -> np.ndarray:
    """Returns the element at which each slot starts, or -1."""
    used = slots[slots >= 0].tolist()
    if used and max(used) >= len(array):
        raise GorgonError(
            f"{name} has {len(array)} slots, but slot {max(used)} is asked for; enlarge it or correct {indices_name}"
        )
    if not array.flags.aligned or min(array.strides) < 0:
        raise GorgonError(f"{name} is reversed or misaligned in memory; give a contiguous copy")
    if written:
        check_writable(name, array)
        if len(set(used)) < len(used):
            raise GorgonError(f"{indices_name} has two sequences write one slot of {name}; give each its own")
    return np.where(slots < 0, -1, slots * (array.strides[0] // array.itemsize))


def _layout(states: np.ndarray) -> Layout:
    # The stride of an axis of size 1 is arbitrary, and should not cause another compilation.
    axes = zip(states.strides[-3:], states.shape[-3:], strict=True)
    return Layout(states.dtype.name, *(stride // states.itemsize if size > 1 else 0 for stride, size in axes))
