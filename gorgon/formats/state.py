"""The schema of the loop's state: the tensors through which a host and a compiled library talk.

A slot holds one sequence for its lifetime. A batch entry is one sequence's part in one step, and a row is one token of
that step. A token's position is its place in the text, and its cell is where its K/V lie in the slot's pages. The two
differ only for the nodes of a draft tree, until commit moves the accepted ones.

The host allocates every tensor, zeroed. A tensor that has been released keeps its dtype and its dimensions, and one
that is added names a capability, so that older libraries still run. After a change, run
`python -m gorgon.runtime.generate`, which writes both hosts' views of this schema.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, IntEnum, IntFlag
from typing import Literal

PAGE = 64  # cells in a K/V page; also the most nodes in a tree, so that a tree spans two pages at most
MAX_DEPTH = 16  # of a draft tree
MAX_CHILDREN = 16  # that a drafter proposes for one node
MAX_NODES = 512  # candidates per sequence, from which the tree is chosen
MAX_STOP_IDS = 32
MAX_BIASES = 1024
MAX_LOGPROBS = 128
CALIBRATION_BUCKETS = 512
PLANNER_WORDS = 512  # of `planner_memory`

PLANNER = "planner"  # the capability of a library that sizes its own draft trees
SCORING = "scoring"  # the capability of a library whose entry point `score` gives a prompt's log-probabilities
CAPABILITIES = (PLANNER, SCORING)


@dataclass(frozen=True)
class Capacity:
    """The sizes that a library is compiled for."""

    sequences: int
    rows: int
    context: int
    vocabulary: int
    outputs: int = 0  # if fewer than all rows may get logits

    @property
    def most_outputs(self) -> int:
        return self.outputs or self.rows

    @property
    def limits(self) -> dict[str, int]:
        """Returns the largest sizes that a call of an entry point may have, by name."""
        return {"max_sequences": self.sequences, "max_rows": self.rows, "max_outputs": self.most_outputs}


class Place(IntEnum):
    """The fields of `row_place`. A row sees cells 0 to SHARED - 1, and for each later position the cell in PATH."""

    SLOT = 0
    POSITION = 1
    CELL = 2  # -1: the row's K/V are dropped
    SHARED = 3
    PATH = 4


class NodeSource(IntFlag):
    """Who proposed a draft token. Several may have proposed the same one."""

    DRAFTER = 1
    LOOKUP = 2  # prompt lookup: the token followed an earlier occurrence of the same n-gram
    HINT = 4  # the host, through `batch_hints`


class Timed(IntEnum):
    """The fields of `step_seconds`: the parts of a step that a host times, by the wall clock."""

    LEVELS = 0  # all of the drafter's passes
    REST = 1  # everything else, but for a draft model's `catch_up`


class Node(IntEnum):
    """The fields of a draft candidate in `nodes`. Node 0 is the root: the sequence's last token."""

    TOKEN = 0
    PARENT = 1
    DEPTH = 2
    BUCKET = 3  # of the calibration table
    SOURCES = 4  # a set of `NodeSource` flags
    CHOICE = 5  # its index in a fixed tree
    GROWN = 6  # whether its children have been proposed
    EXPANSION = 7  # the order in which the drafter ran on it, or -1
    RANK = 8  # its row within the verified tree, or -1


@dataclass(frozen=True)
class Dimension:
    """A named extent of `ceil(base / per) + plus`, where a string stands for the manifest's limit of that name.

    A `base` that is a number is the compiler's own choice, which a host reads from the shapes in the manifest.
    """

    name: str
    base: str | int
    per: str | int = 1
    plus: int = 0

    def size(self, capacity: Capacity) -> int:
        limits = {
            "sequences": capacity.sequences,
            "rows": capacity.rows,
            "context": capacity.context,
            "vocabulary": capacity.vocabulary,
            "outputs": capacity.most_outputs,
            "page": PAGE,
            "depth": MAX_DEPTH,
            "biases": MAX_BIASES,
        }
        base = limits[self.base] if isinstance(self.base, str) else self.base
        per = limits[self.per] if isinstance(self.per, str) else self.per
        return -(-base // per) + self.plus


SLOTS = Dimension("slots", "sequences")
ENTRIES = Dimension("entries", "sequences")
ROWS = Dimension("rows", "rows")
ROW_BOUNDS = Dimension("row_bounds", "rows", plus=1)
OUTPUTS = Dimension("outputs", "outputs")
TOKENS = Dimension("tokens", "context", plus=1)
PAGES = Dimension("pages", "context", per="page", plus=1)  # a tree may reach into the page after the text's last
TREE = Dimension("tree", "page")
ACCEPTED = Dimension("accepted", "depth", plus=1)  # a whole path, and the token sampled at its end
BIASES = Dimension("biases", "biases")
MASK_WORDS = Dimension("mask_words", "vocabulary", per=32)
STOPS = Dimension("stops", MAX_STOP_IDS)
LOGPROBS = Dimension("logprobs", MAX_LOGPROBS)
NODES = Dimension("nodes", MAX_NODES)
NODE_FIELDS = Dimension("node_fields", len(Node))
PLACE_FIELDS = Dimension("place_fields", Place.PATH + MAX_DEPTH)
BUCKETS = Dimension("buckets", CALIBRATION_BUCKETS)
PLANNER_MEMORY = Dimension("planner_words", PLANNER_WORDS)


class Writer(Enum):
    HOST = "the host"
    LIBRARY = "the library"
    BOTH = "the host and the library"
    PLANNER = "the library's planner, or without one the host"


@dataclass(frozen=True)
class StateTensor:
    name: str
    dtype: Literal["int32", "float32"]
    shape: tuple[Dimension | int, ...]
    writer: Writer
    description: str
    reported: bool = False  # every step reads it, so a device with its own memory brings it back with the others
    capability: str | None = None  # only a library whose manifest lists this has the tensor

    def sizes(self, capacity: Capacity) -> tuple[int, ...]:
        return tuple(extent if isinstance(extent, int) else extent.size(capacity) for extent in self.shape)


_PER_SLOT = (
    StateTensor("tokens", "int32", (SLOTS, TOKENS), Writer.BOTH, "Holds the text, to which commit appends."),
    StateTensor("page_table", "int32", (SLOTS, PAGES), Writer.HOST, "Lists the sequence's K/V pages in order."),
    StateTensor(
        "window_table",
        "int32",
        (SLOTS, PAGES),
        Writer.HOST,
        "Lists its sliding-window pages. Those behind the window are stale.",
    ),
    StateTensor("state_table", "int32", (SLOTS,), Writer.HOST, "Names the sequence's block of recurrent state."),
    StateTensor("prompt_length", "int32", (SLOTS,), Writer.HOST, "Counts the tokens before the answer."),
    StateTensor("length_limit", "int32", (SLOTS,), Writer.HOST, "Bounds the text's length after this step."),
    StateTensor("stop_count", "int32", (SLOTS,), Writer.HOST, "Counts the ids in `stop_ids`."),
    StateTensor("stop_ids", "int32", (SLOTS, STOPS), Writer.HOST, "Lists tokens after which no draft is accepted."),
    StateTensor("temperature", "float32", (SLOTS,), Writer.HOST, "Divides the logits; 0 means greedy."),
    StateTensor("top_k", "int32", (SLOTS,), Writer.HOST, "Keeps that many likeliest tokens; 0 keeps all."),
    StateTensor("top_p", "float32", (SLOTS,), Writer.HOST, "Keeps the likeliest tokens up to this probability."),
    StateTensor("min_p", "float32", (SLOTS,), Writer.HOST, "Drops tokens below this share of the best one's chance."),
    StateTensor("seed", "int32", (SLOTS, 2), Writer.HOST, "Holds the two halves of the sampler's 64-bit seed."),
    StateTensor("repetition_penalty", "float32", (SLOTS,), Writer.HOST, "Scales the logits of the text's tokens."),
    StateTensor("presence_penalty", "float32", (SLOTS,), Writer.HOST, "Lowers the logits of the answer's tokens."),
    StateTensor("frequency_penalty", "float32", (SLOTS,), Writer.HOST, "Lowers them again for each occurrence."),
    StateTensor("bias_count", "int32", (SLOTS,), Writer.HOST, "Counts the logit biases."),
    StateTensor("bias_ids", "int32", (SLOTS, BIASES), Writer.HOST, "Lists the tokens that have a bias."),
    StateTensor("bias_values", "float32", (SLOTS, BIASES), Writer.HOST, "Holds what is added to their logits."),
    StateTensor(
        "logprob_count",
        "int32",
        (SLOTS,),
        Writer.HOST,
        "Asks for no log-probabilities if 0. With n + 1 it asks for the chosen token's and those of the n likeliest.",
    ),
    StateTensor("masked", "int32", (SLOTS,), Writer.HOST, "Says whether `token_mask` applies."),
    StateTensor("typical", "int32", (SLOTS,), Writer.HOST, "Selects Medusa's typical acceptance over the exact rule."),
    StateTensor(
        "choice_count",
        "int32",
        (SLOTS,),
        Writer.HOST,
        "Counts the nodes of a fixed tree, root included; 0 lets the scores shape the tree.",
    ),
    StateTensor(
        "choices",
        "int32",
        (SLOTS, TREE, 2),
        Writer.HOST,
        "Gives each node of a fixed tree its parent's index and its rank among the drafter's proposals.",
    ),
)

_PER_ENTRY = (
    StateTensor("batch_slot", "int32", (ENTRIES,), Writer.HOST, "Names the entry's slot."),
    StateTensor("batch_start", "int32", (ENTRIES,), Writer.HOST, "Gives the position of the entry's first row."),
    StateTensor(
        "batch_chain",
        "int32",
        (ENTRIES,),
        Writer.HOST,
        "Counts the rows taken from `tokens`. The last of them is the tree's root.",
    ),
    StateTensor("batch_outputs", "int32", (ENTRIES,), Writer.HOST, "Says how many of the last of those get logits."),
    StateTensor("batch_samples", "int32", (ENTRIES,), Writer.HOST, "Says whether a token is sampled at the root."),
    StateTensor("batch_budget", "int32", (ENTRIES,), Writer.HOST, "Bounds the number of draft nodes."),
    StateTensor(
        "batch_draft_start",
        "int32",
        (ENTRIES,),
        Writer.HOST,
        "Gives the first position that the drafter has yet to see; -1 leaves the drafter out.",
    ),
    StateTensor(
        "batch_hint_count",
        "int32",
        (ENTRIES,),
        Writer.HOST,
        "Counts the nodes that the host drafts itself, which are verified first.",
    ),
    StateTensor(
        "batch_hints",
        "int32",
        (ENTRIES, TREE, 2),
        Writer.HOST,
        "Gives each hint's token and parent. The root is node 0, and hint i is node i + 1.",
    ),
)

_PER_STEP = (
    StateTensor("token_limit", "int32", (1,), Writer.HOST, "Gives the first id that is never sampled."),
    StateTensor("context_size", "int32", (1,), Writer.HOST, "Gives the context length that was chosen at load."),
    StateTensor("use_lookup", "int32", (1,), Writer.HOST, "Says whether prompt lookup proposes tokens."),
    StateTensor("beam_width", "int32", (1,), Writer.PLANNER, "Bounds the nodes per sequence in one drafter pass."),
    StateTensor("proposals", "int32", (1,), Writer.PLANNER, "Counts the children asked of the drafter per node."),
    StateTensor("beam_floor", "float32", (1,), Writer.PLANNER, "Keeps nodes that score no more from the drafter."),
    StateTensor("node_floor", "float32", (1,), Writer.PLANNER, "Keeps nodes that score no more from the target."),
    StateTensor("row_price", "float32", (ROW_BOUNDS,), Writer.PLANNER, "Prices a step by its row count, in tokens."),
    StateTensor(
        "token_mask",
        "int32",
        (OUTPUTS, MASK_WORDS),
        Writer.HOST,
        "Has a bit per token for each output; a set bit allows the token.",
    ),
)

_LAYOUT = (
    StateTensor("row_count", "int32", (1,), Writer.LIBRARY, "Counts the rows of the next pass.", reported=True),
    StateTensor("output_count", "int32", (1,), Writer.LIBRARY, "Counts the rows that get logits.", reported=True),
    StateTensor("tile_count", "int32", (1,), Writer.LIBRARY, "Counts the tiles: runs of up to PAGE rows of one entry."),
    StateTensor("tile_start", "int32", (ROW_BOUNDS,), Writer.LIBRARY, "Gives each tile's first row, then the end."),
    StateTensor("row_token", "int32", (ROWS,), Writer.LIBRARY, "Gives each row's token."),
    StateTensor("row_parent", "int32", (ROWS,), Writer.LIBRARY, "Gives the parent's row, or -1 outside a draft."),
    StateTensor("row_node", "int32", (ROWS,), Writer.LIBRARY, "Gives the row's index in `nodes`."),
    StateTensor("row_place", "int32", (ROWS, PLACE_FIELDS), Writer.LIBRARY, "Holds each row's `Place` fields."),
    StateTensor("output_row", "int32", (ROWS,), Writer.LIBRARY, "Gives each output's row."),
    StateTensor("output_entry", "int32", (ROWS,), Writer.LIBRARY, "Gives each output's batch entry."),
    StateTensor("root_row", "int32", (ENTRIES,), Writer.LIBRARY, "Gives the row of the tree's root."),
    StateTensor("root_output", "int32", (ENTRIES,), Writer.LIBRARY, "Gives the output of the tree's root."),
    StateTensor(
        "tree_size",
        "int32",
        (ENTRIES,),
        Writer.BOTH,
        "Counts the tree's rows, root included. A host may cut the tree short before accept.",
    ),
)

_CANDIDATES = (
    StateTensor("node_count", "int32", (ENTRIES,), Writer.LIBRARY, "Counts the draft candidates."),
    StateTensor("expansion_count", "int32", (ENTRIES,), Writer.LIBRARY, "Counts those that the drafter has run on."),
    StateTensor("nodes", "int32", (ENTRIES, NODES, NODE_FIELDS), Writer.LIBRARY, "Holds each one's `Node` fields."),
    StateTensor(
        "node_score",
        "float32",
        (ENTRIES, NODES),
        Writer.LIBRARY,
        "Estimates the chance that the whole path to a node is accepted.",
    ),
    StateTensor(
        "node_prior",
        "float32",
        (ENTRIES, NODES),
        Writer.LIBRARY,
        "Holds the chance of the path's last token, before calibration.",
    ),
    StateTensor(
        "beam_mass",
        "float32",
        (1,),
        Writer.LIBRARY,
        "Sums the scores of the nodes that the drafter would run on next.",
        reported=True,
    ),
    StateTensor(
        "draft_gain",
        "float32",
        (1,),
        Writer.LIBRARY,
        "Estimates the tokens that the drafter's last pass adds.",
        reported=True,
    ),
    StateTensor("calibration", "float32", (BUCKETS, 2), Writer.LIBRARY, "Sums each bucket's hits and its priors."),
)

_RESULTS = (
    StateTensor("accepted_count", "int32", (ENTRIES,), Writer.LIBRARY, "Counts the step's new tokens.", reported=True),
    StateTensor(
        "accepted_tokens", "int32", (ENTRIES, ACCEPTED), Writer.LIBRARY, "Lists the new tokens.", reported=True
    ),
    StateTensor(
        "accepted_rows",
        "int32",
        (ENTRIES, ACCEPTED),
        Writer.LIBRARY,
        "Gives the row whose logits yielded each new token.",
    ),
    StateTensor(
        "accepted_sources",
        "int32",
        (ENTRIES, ACCEPTED),
        Writer.LIBRARY,
        "Holds each new token's `NodeSource` flags.",
        reported=True,
    ),
    StateTensor(
        "accepted_logprobs", "float32", (ENTRIES, ACCEPTED), Writer.LIBRARY, "Holds each new token's log-probability."
    ),
    StateTensor(
        "top_tokens",
        "int32",
        (ENTRIES, ACCEPTED, LOGPROBS),
        Writer.LIBRARY,
        "Lists the likeliest tokens at each new token's position, best first.",
    ),
    StateTensor(
        "top_logprobs",
        "float32",
        (ENTRIES, ACCEPTED, LOGPROBS),
        Writer.LIBRARY,
        "Holds the log-probabilities of `top_tokens`.",
    ),
)

_PLANNER = (
    StateTensor(
        "tree_rows",
        "int32",
        (1,),
        Writer.HOST,
        "Fixes the rows of each tree, root included; 0 leaves them to the planner.",
        capability=PLANNER,
    ),
    StateTensor(
        "draft_forced",
        "int32",
        (1,),
        Writer.HOST,
        "Says whether each step verifies a node even at a loss.",
        capability=PLANNER,
    ),
    StateTensor(
        "step_seconds",
        "float32",
        (len(Timed),),
        Writer.HOST,
        "Holds the `Timed` parts of the last step.",
        capability=PLANNER,
    ),
    StateTensor(
        "backlog_limit",
        "int32",
        (1,),
        Writer.LIBRARY,
        "Lets the drafter run in the next step if it has at most this many tokens to read first; -1 pauses it.",
        reported=True,
        capability=PLANNER,
    ),
    StateTensor(
        "draft_deeper",
        "int32",
        (1,),
        Writer.LIBRARY,
        "Says whether the drafter's next level is worth its time.",
        reported=True,
        capability=PLANNER,
    ),
    StateTensor(
        "planner_memory",
        "float32",
        (PLANNER_MEMORY,),
        Writer.LIBRARY,
        "Holds what the planner has learnt, in a layout that no host knows.",
        capability=PLANNER,
    ),
)

_SCORING = (
    StateTensor(
        "prompt_logprobs",
        "float32",
        (OUTPUTS,),
        Writer.LIBRARY,
        "Holds the log-probability of the prompt's token that follows each output.",
        capability=SCORING,
    ),
    StateTensor(
        "prompt_top_tokens",
        "int32",
        (OUTPUTS, LOGPROBS),
        Writer.LIBRARY,
        "Lists the likeliest tokens in that token's place, best first.",
        capability=SCORING,
    ),
    StateTensor(
        "prompt_top_logprobs",
        "float32",
        (OUTPUTS, LOGPROBS),
        Writer.LIBRARY,
        "Holds the log-probabilities of `prompt_top_tokens`.",
        capability=SCORING,
    ),
)

SCHEMA = (*_PER_SLOT, *_PER_ENTRY, *_PER_STEP, *_LAYOUT, *_CANDIDATES, *_RESULTS, *_PLANNER, *_SCORING)


def capabilities_of(names: Collection[str]) -> set[str]:
    """Returns the capabilities that a library needs in order to have those tensors."""
    return {tensor.capability for tensor in SCHEMA if tensor.capability and tensor.name in names}


def tensors(capacity: Capacity, capabilities: Collection[str] = ()) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Returns the dtype and the shape of each tensor of a library with those capabilities, by name."""
    present = [tensor for tensor in SCHEMA if tensor.capability is None or tensor.capability in capabilities]
    return {tensor.name: (tensor.dtype, tensor.sizes(capacity)) for tensor in present}
