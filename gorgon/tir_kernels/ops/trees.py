"""The draft stage: plant each sequence's root, let the drafter grow it level by level, and choose the rows to verify.

These operators have no results but the loop's state, which `gorgon.formats.state` describes. `shift` is how far a
drafter's positions lag the text: 1 if it pairs each hidden state with the token that follows it.
"""

from dataclasses import dataclass

from gorgon.formats.state import MAX_CHILDREN
from gorgon.tir_kernels.ops.base import Operand, Operands, Operator

_CANDIDATES = ("nodes", "node_count", "node_score", "node_prior")
_BATCH = (
    *("row_count", "row_token", "row_parent", "row_node", "row_place"),
    *("output_count", "output_row", "output_entry", "tile_count", "tile_start"),
)

PROPOSED_TOKENS = Operand(("outputs", MAX_CHILDREN), "int32")
PROPOSAL_PROBABILITIES = Operand(("outputs", MAX_CHILDREN))


@dataclass(frozen=True)
class Plant(Operator):
    """Starts each sequence's candidates with its root and the host's hints, and lays out the drafter's first pass."""

    name = "plant"
    updates_state = (*_CANDIDATES, *_BATCH, "expansion_count")
    shift: int


@dataclass(frozen=True)
class Grow(Operator):
    """Adds the drafter's proposals as children, and lays out its next pass over the likeliest nodes one level down."""

    name = "grow"
    updates_state = (*_CANDIDATES, *_BATCH, "expansion_count", "draft_gain", "beam_mass")
    shift: int

    @property
    def inputs(self) -> Operands:
        return {"proposed": PROPOSED_TOKENS, "probabilities": PROPOSAL_PROBABILITIES}


@dataclass(frozen=True)
class Choose(Operator):
    """Takes the batch's likeliest nodes while their expected tokens outweigh `row_price`, and lays out their rows.

    Prompt lookup extends a node once it is taken, so it costs nothing for nodes that are not.
    """

    name = "choose"
    updates_state = (*_CANDIDATES, *_BATCH, "root_row", "root_output", "tree_size")


@dataclass(frozen=True)
class RecordAccepted(Operator):
    """Appends the accepted tokens to the text, and scores each candidate whose outcome they reveal, verified or not."""

    name = "record_accepted"
    updates_state = ("tokens", "calibration")
