"""Fits the context length and the block pools to a device's memory.

There is one pool for each pooled role of a library: K/V pages, sliding-window pages and recurrent states.
"""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field

from gorgon.errors import GorgonError
from gorgon.formats.manifest import POOLED, Limits, Manifest, Role
from gorgon.runtime.scheduling.allocator import LONG_CHAT_TOKENS, Allocator
from gorgon.runtime.scheduling.block_pool import BlockPool
from gorgon.runtime.tensors import tensor_bytes

_MEGABYTE = 10**6
_FEWEST_CACHED_BLOCKS = 4  # however large a block is, the prefix cache must hold enough for one chat
_SMALLEST_BLOCK_BYTES = 2**14  # even a page without K/V costs a key in the prefix cache
_TYPICAL_TOKENS = 2048  # spare memory is split between the pools as sequences of this length need it
_STATES_WANTED = 5  # per sequence: its live recurrent state, and four snapshots for the prefix cache
_STATES_RESERVED = 2  # the same, where memory is taken whether or not it is used
# Beyond its length in pages, a sliding window may start within a page, and a draft tree may reach into one more.
_EXTRA_WINDOW_PAGES = 2
_AGENT_TOKENS = 32768  # an agent's chat with its answers; no context is cut below this for the sake of anything else
# Beside a long chat, the prefix cache keeps a side request, such as one for a title or a summary.
_SIDE_TOKENS = 8192
_SIDE_WINDOWS = 2  # a text resumes from its last window, or from the one before its answer
_SIDE_STATES = 12  # about as many snapshots as a long prompt and its answer leave
_SIDE_PARTS = 4  # it takes at most one of this many parts of the pools' memory
_SHARED_SEQUENCES = 16  # the typical ones, beside a whole one, for which a model that shares a budget asks


@dataclass(frozen=True)
class MemoryPolicy:
    """How much of a device's memory a model may take."""

    available: int  # bytes for the weights, the workspace and the pools
    prefix_cache_bytes: int  # of each pool's unused blocks, kept for later prompts
    # If set, the pools grow past one whole sequence by no more than that many typical ones, and half of what is left.
    typical_sequences: int | None = None
    unit: str = "MB"  # this and `cure` word the error for a model that does not fit
    cure: str = "raise max_memory"


@dataclass(frozen=True)
class MemoryPlan:
    context: int
    shortened: bool  # no context length was asked for, and the model's own does not fit
    blocks: dict[Role, int]  # the size of each pool
    cached_blocks: dict[Role, int]  # the most unused blocks that the prefix cache keeps in each
    side_blocks: dict[Role, int] = field(default_factory=dict)  # how many more it keeps once there is a long chat
    encoder_refusal: str = ""  # why there is no room for a vision tower, if there is none

    def allocator(self, limits: Limits) -> Allocator:
        pools = {
            role: BlockPool(count, self.cached_blocks[role], self.side_blocks.get(role, 0))
            for role, count in self.blocks.items()
        }
        return Allocator(limits.page, pools["pages"], pools.get("window_pages"), limits.window, pools.get("recurrent"))


@dataclass(frozen=True)
class Footprint:
    """A library's memory in bytes."""

    limits: Limits
    weights: int
    workspace: int
    block_bytes: dict[Role, int]  # always has "pages", since they index the prefix cache
    tower: int = 0  # the weights and the workspace of a vision tower, which only the first image makes it take

    @classmethod
    def of(cls, manifest: Manifest) -> "Footprint":
        encoder = manifest.encoder.tensors if manifest.encoder else ()
        specs = manifest.tensors if manifest.generates else encoder

        def total(role: Role, dtype: str | None = None) -> int:
            return sum(tensor_bytes(spec) for spec in specs if spec.role == role and dtype in (None, spec.dtype))

        block_bytes = {role: total(role) for role in POOLED if total(role) or role == "pages"}
        # The float state is logits and hidden states. The integer state is small, and mostly untouched.
        workspace = total("arena") + total("state", "float32") + total("input")
        tower = sum(map(tensor_bytes, encoder)) if manifest.sees_images else 0
        return cls(manifest.limits, total("weight"), workspace, block_bytes, tower)

    @property
    def fixed(self) -> int:
        """The bytes that do not depend on the requests."""
        return self.weights + self.workspace

    def blocks(self, tokens: int, states: int = 1) -> dict[Role, int]:
        """Returns the most blocks of each pool that one sequence of that length holds."""
        limits = self.limits
        pages = -(-tokens // limits.page) + 1  # a draft tree may reach into the page after the text's last
        window_pages = -(-(limits.window + limits.rows) // limits.page) + _EXTRA_WINDOW_PAGES
        counts: dict[Role, int] = {"pages": pages, "window_pages": min(pages, window_pages), "recurrent": states}
        return {role: counts[role] for role in self.block_bytes}

    def side_blocks(self, context: int, room: int) -> dict[Role, int]:
        """Returns the blocks that keep a side request cached, or as many as a part of the pools' `room` holds."""
        if context <= LONG_CHAT_TOKENS:
            return dict.fromkeys(self.block_bytes, 0)
        blocks = self.blocks(min(context, _SIDE_TOKENS), _SIDE_STATES)
        if "window_pages" in blocks:
            blocks["window_pages"] *= _SIDE_WINDOWS
        return self.at_most(blocks, room // _SIDE_PARTS)

    def at_most(self, blocks: Mapping[Role, int], size: int) -> dict[Role, int]:
        """Returns the counts, scaled down alike if they take more than `size` bytes."""
        total = self.pool_bytes(blocks)
        return {role: count * size // total if total > size else count for role, count in blocks.items()}

    def pool_bytes(self, blocks: Mapping[Role, int]) -> int:
        return sum(count * self.block_bytes[role] for role, count in blocks.items())

    def sequence(self, tokens: int, states: int = 1) -> int:
        """Returns the most bytes that one sequence of that length holds."""
        return self.pool_bytes(self.blocks(tokens, states))


def megabytes(size: int) -> int:
    return -(-size // _MEGABYTE)


def plan_memory(manifest: Manifest, context: int | None, policy: MemoryPolicy) -> MemoryPlan:
    """A `context` of None asks for the model's own, or as much of it as fits."""
    longest = manifest.limits.context
    if context and context > longest:
        raise GorgonError(f"context_window_size is {context}, but the model has {longest}; ask for no more")
    footprint = Footprint.of(manifest)
    room = policy.available - footprint.fixed
    if footprint.sequence(context or 1) > room:
        raise _does_not_fit(footprint, context or 1, policy)
    fitted = context or _fit_context(footprint, room)
    # The pools leave the tower its part of the budget, unless one whole sequence needs that.
    spare = room - footprint.sequence(fitted)
    has_tower_room = footprint.tower <= spare
    if has_tower_room:
        room -= footprint.tower
    side_blocks = footprint.side_blocks(fitted, room)
    cached_blocks = {
        role: max(policy.prefix_cache_bytes // max(size, _SMALLEST_BLOCK_BYTES), _FEWEST_CACHED_BLOCKS)
        for role, size in footprint.block_bytes.items()
    }
    return MemoryPlan(
        context=fitted,
        shortened=not context and fitted < longest,
        blocks=_size_pools(footprint, fitted, room, policy, side_blocks),
        cached_blocks=cached_blocks,
        side_blocks=side_blocks,
        encoder_refusal="" if has_tower_room else _no_tower_room(footprint, fitted, spare, policy),
    )


def budget_share(footprint: Footprint, context: int | None, budget: int, models: int) -> int:
    """Returns the bytes that one of several models may take of their common budget.

    That is an equal part, but no more than the model is likely to use, and no less than an agent's chat and a side
    request need. It does not depend on what is loaded, so a model has the same context each time.
    """
    longest = context or footprint.limits.context
    side = footprint.pool_bytes(footprint.side_blocks(longest, budget))
    least = footprint.sequence(context or min(longest, _AGENT_TOKENS), _STATES_WANTED) + side
    typical = footprint.sequence(min(longest, _TYPICAL_TOKENS), _STATES_WANTED)
    most = footprint.sequence(longest) + _SHARED_SEQUENCES * typical
    pools = max(least, min(budget // models - footprint.fixed - footprint.tower, most))
    return min(footprint.fixed + footprint.tower + pools, budget)


def _fit_context(footprint: Footprint, room: int) -> int:
    """Returns the model's own context if it fits, and otherwise as much as does."""
    longest = footprint.limits.context

    def fitting(size: int) -> int:
        return bisect_right(range(1, longest + 1), size, key=footprint.sequence)

    most = fitting(room)
    if most <= _AGENT_TOKENS:
        return most
    room -= footprint.tower
    if fitting(room) == longest:
        return longest
    # A context that took all the room would leave none for the windows and snapshots from which a chat resumes.
    resuming = footprint.side_blocks(most, room)
    resuming["pages"] = 0
    return max(fitting(room - footprint.pool_bytes(resuming)), _AGENT_TOKENS)


def _size_pools(
    footprint: Footprint, context: int, room: int, policy: MemoryPolicy, side_blocks: Mapping[Role, int]
) -> dict[Role, int]:
    """Gives each pool what one whole sequence needs, then what a side request does, then its share of the rest."""
    typical = min(context, _TYPICAL_TOKENS)
    spare = room - footprint.sequence(context)
    if policy.typical_sequences:
        spare = min(spare // 2, policy.typical_sequences * footprint.sequence(typical, _STATES_RESERVED))
    resuming = footprint.at_most({**side_blocks, "pages": 0}, spare)  # its pages are those that the chat leaves free
    spare -= footprint.pool_bytes(resuming)
    shares = footprint.blocks(typical, _STATES_WANTED)
    most_per_sequence = footprint.blocks(context, _STATES_WANTED)
    blocks = {}
    for role, least in footprint.blocks(context).items():
        blocks[role] = footprint.limits.sequences * most_per_sequence[role]
        if footprint.block_bytes[role]:
            affordable = least + resuming[role] + spare * shares[role] // footprint.pool_bytes(shares)
            blocks[role] = min(blocks[role], affordable)
    return blocks


def _no_tower_room(footprint: Footprint, context: int, spare: int, policy: MemoryPolicy) -> str:
    return (
        f"images need {megabytes(footprint.tower)} MB more, and a context of {context} tokens leaves "
        f"{spare // _MEGABYTE} {policy.unit}; {policy.cure}, or set a shorter context_window_size"
    )


def _does_not_fit(footprint: Footprint, context: int, policy: MemoryPolicy) -> GorgonError:
    weights = megabytes(footprint.weights)
    workspace = megabytes(footprint.workspace)
    sequence = megabytes(footprint.sequence(context))
    held = "K/V and state" if "recurrent" in footprint.block_bytes else "K/V"
    return GorgonError(
        f"the model needs {weights + workspace + sequence} MB (weights {weights} + workspace {workspace} + "
        f"{held} {sequence}) and {policy.available // _MEGABYTE} {policy.unit} are available; "
        f"{policy.cure}, shorten the context or use q4"
    )
