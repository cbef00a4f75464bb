"""The terms in which the loop's state is described: its limits, fields and dimensions."""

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
CALIBRATION_BUCKETS = 1024
PLANNER_WORDS = 512  # of `planner_memory`
LEARNED_TABLES = 5  # one for each length of suffix
LEARNED_ENTRIES = 2**16  # in a table, at most
LEARNED_WORDS = 8  # in an entry

PLANNER = "planner"  # the capability of a library that sizes its own draft trees
SCORING = "scoring"  # the capability of a library whose entry point `score` gives a prompt's log-probabilities
LEARNING = "learning"  # the capability of a library that drafts from what the model has written before
IMAGE_ROWS = "image_rows"  # the capability of a library whose prompt rows may be embeddings that the host supplies
CAPABILITIES = (PLANNER, SCORING, LEARNING, IMAGE_ROWS)

IMAGE_ROW = -1  # stands in `tokens` for each row of an image
IMAGE_EMBEDDINGS = "image_embeddings"  # the host's tensor [rows, hidden size], in the order of `supplied_offsets`


@dataclass(frozen=True)
class Capacity:
    """The sizes that a library is compiled for."""

    sequences: int
    rows: int
    context: int
    vocabulary: int
    outputs: int = 0  # if fewer than all rows may get logits
    only_many_rows: bool = False  # a few rows need not be fast, so kernels may leave out their special cases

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
    SHARED = 3  # beyond POSITION + 1 only in an image whose rows see each other
    PATH = 4


class Supplied(IntEnum):
    """The fields of `supplied_span`: the run of a sequence's rows that the host describes in this step."""

    POSITION = 0  # of the first
    COUNT = 1
    INDEX = 2  # of the first in `supplied_offsets`


class Offset(IntEnum):
    """The fields of `supplied_offsets`, which count from the row's position."""

    AHEAD = 0  # to the last position that it sees
    TIME = 1  # to its three positions in M-RoPE
    HEIGHT = 2
    WIDTH = 3


class NodeSource(IntFlag):
    """Who proposed a draft token. Several may have proposed the same one."""

    DRAFTER = 1
    LOOKUP = 2  # prompt lookup: the token followed an earlier occurrence of the same n-gram
    HINT = 4  # the host, through `batch_hints`
    LEARNED = 8  # the learned drafter, and nobody else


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


class _TableSize(Dimension):
    """A power of two, which is less than `base` for a vocabulary too small to fill that."""

    def size(self, capacity: Capacity) -> int:
        return min(super().size(capacity), 4 << capacity.vocabulary.bit_length())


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
LEARNED_TABLE = _TableSize("learned_entries", LEARNED_ENTRIES)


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
