"""The tensors through which a host and the compiled loop talk. The host allocates all of them, zeroed.

A slot holds one sequence for its lifetime; a batch entry is one sequence's part in one step; a row is one token of
that step. A token's position is its place in the text, and its cell is where its K/V lie in the slot's pages. The
two differ only for the nodes of a draft tree, until commit moves the accepted ones.
"""

from dataclasses import dataclass
from enum import IntEnum, IntFlag

PAGE = 64  # cells; also the most nodes in a tree, so that a tree spans two pages at most
MAX_DEPTH = 16
MAX_CHILDREN = 16
MAX_NODES = 512  # candidates per sequence, from which the tree is chosen
MAX_STOP_IDS = 32
MAX_BIASES = 1024
MAX_LOGPROBS = 128
CALIBRATION_BUCKETS = 512


@dataclass(frozen=True)
class Capacity:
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
    """Where a row stands. It sees cells 0 to SHARED - 1, and for each later position the cell listed in PATH."""

    SLOT = 0
    POSITION = 1
    CELL = 2  # -1: the row's K/V are dropped
    SHARED = 3
    PATH = 4


class Source(IntFlag):
    """Who proposed a draft token. Several may have proposed the same one."""

    DRAFTER = 1
    LOOKUP = 2  # prompt lookup: the token followed an earlier occurrence of the same n-gram
    HINT = 4  # the host, through `batch_hints`


class Node(IntEnum):
    """A draft candidate. Node 0 is the root: the sequence's last token."""

    TOKEN = 0
    PARENT = 1
    DEPTH = 2
    BUCKET = 3  # of the calibration table
    SOURCES = 4  # a set of `Source` flags
    CHOICE = 5  # its entry in a fixed tree
    GROWN = 6  # whether its children have been proposed
    EXPANSION = 7  # the order in which the drafter ran on it, or -1
    RANK = 8  # its row within the verified tree, or -1


def tensors(capacity: Capacity) -> dict[str, tuple[str, tuple[int, ...]]]:
    slots, rows = capacity.sequences, capacity.rows
    integer, real = ("int32", (slots,)), ("float32", (slots,))
    return {
        # By slot, written by the host.
        "tokens": ("int32", (slots, capacity.context + 1)),  # commit appends to it
        "page_table": ("int32", (slots, -(-capacity.context // PAGE) + 1)),
        "window_table": ("int32", (slots, -(-capacity.context // PAGE) + 1)),  # stale behind the window
        "state_table": integer,  # the sequence's unit in the recurrent tensors
        "prompt_length": integer,
        "length_limit": integer,
        "stop_count": integer,
        "stop_ids": ("int32", (slots, MAX_STOP_IDS)),
        "temperature": real,
        "top_k": integer,
        "top_p": real,
        "min_p": real,
        "seed": ("int32", (slots, 2)),
        "repetition_penalty": real,
        "presence_penalty": real,
        "frequency_penalty": real,
        "bias_count": integer,
        "bias_ids": ("int32", (slots, MAX_BIASES)),
        "bias_values": ("float32", (slots, MAX_BIASES)),
        "logprob_count": integer,  # 0: none; n + 1: the chosen token's, and those of the n likeliest
        "masked": integer,  # whether token_mask applies
        "typical": integer,  # Medusa's typical acceptance instead of the exact rule
        "choice_count": integer,  # nodes of a fixed tree, root included; 0 lets scores shape it
        "choices": ("int32", (slots, PAGE, 2)),  # parent entry, and rank among the drafter's proposals
        # By batch entry, written by the host.
        "batch_slot": integer,
        "batch_start": integer,  # the position of the first row
        "batch_chain": integer,  # rows taken from `tokens`; the last of them is the root
        "batch_outputs": integer,  # how many of those, from the end, get logits
        "batch_samples": integer,  # whether a token is sampled at the root
        "batch_budget": integer,  # the most draft nodes
        "batch_draft_start": integer,  # the first position that the drafter has yet to see, or -1 to leave it out
        "batch_hint_count": integer,  # nodes that the host itself drafts, and that are verified first
        "batch_hints": ("int32", (slots, PAGE, 2)),  # token and parent; the root is node 0, hint i is node i + 1
        # For the whole step, written by the host.
        "token_limit": ("int32", (1,)),  # ids from here on are never sampled
        "context_size": ("int32", (1,)),  # as chosen at load
        "use_lookup": ("int32", (1,)),
        "beam_width": ("int32", (1,)),
        "proposals": ("int32", (1,)),  # children asked of the drafter per node
        "beam_floor": ("float32", (1,)),  # nodes less likely than this are not given to the drafter
        "node_floor": ("float32", (1,)),  # nor, below this, to the target
        "row_price": ("float32", (rows + 1,)),  # the cost of a step by its row count, in tokens
        "token_mask": ("int32", (capacity.most_outputs, -(-capacity.vocabulary // 32))),  # set bits allow tokens
        # Written by the library.
        "row_count": ("int32", (1,)),
        "output_count": ("int32", (1,)),
        "tile_count": ("int32", (1,)),
        "tile_start": ("int32", (rows + 1,)),  # a tile is up to PAGE rows of one sequence
        "row_token": ("int32", (rows,)),
        "row_parent": ("int32", (rows,)),  # the parent's row, or -1 outside a draft
        "row_node": ("int32", (rows,)),
        "row_place": ("int32", (rows, Place.PATH + MAX_DEPTH)),
        "output_row": ("int32", (rows,)),
        "output_entry": ("int32", (rows,)),
        "root_row": integer,
        "root_output": integer,
        "tree_size": integer,
        "node_count": integer,
        "expansion_count": integer,
        "nodes": ("int32", (slots, MAX_NODES, len(Node))),
        "node_score": ("float32", (slots, MAX_NODES)),  # the chance that the whole path is accepted
        "node_prior": ("float32", (slots, MAX_NODES)),  # the last step's chance, before calibration
        "beam_mass": ("float32", (1,)),  # summed scores of the nodes that the drafter would run on next
        "draft_gain": ("float32", (1,)),  # tokens that the last expansion is expected to add
        "calibration": ("float32", (CALIBRATION_BUCKETS, 2)),  # hits, and summed priors
        "accepted_count": integer,
        "accepted_tokens": ("int32", (slots, MAX_DEPTH + 1)),
        "accepted_rows": ("int32", (slots, MAX_DEPTH + 1)),  # the row whose logits gave each token
        "accepted_sources": ("int32", (slots, MAX_DEPTH + 1)),  # Node.SOURCES of each token
        "accepted_logprobs": ("float32", (slots, MAX_DEPTH + 1)),
        "top_tokens": ("int32", (slots, MAX_DEPTH + 1, MAX_LOGPROBS)),
        "top_logprobs": ("float32", (slots, MAX_DEPTH + 1, MAX_LOGPROBS)),
    }
