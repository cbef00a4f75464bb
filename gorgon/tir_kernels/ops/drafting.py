"""How a drafter that starts from the target's hidden states hands a feature vector from each node to its children."""

from dataclasses import dataclass

from gorgon.formats.state import PAGE
from gorgon.tir_kernels.ops.base import Operand, Operands, Operator, rows_of


def draft_features(width: int, updated: bool = False) -> Operand:
    """Returns, by slot: the feature that the target left for the root, then the drafter's after each expansion."""
    return Operand(("max_sequences", 1 + PAGE, width), updated=updated)


@dataclass(frozen=True)
class KeepRootFeatures(Operator):
    """After a commit, saves the row of `x` that produced each sequence's newest token."""

    name = "keep_root_features"
    reads_state = True
    width: int

    @property
    def inputs(self) -> Operands:
        return {"x": rows_of(self.width), "features": draft_features(self.width, updated=True)}


@dataclass(frozen=True)
class LoadFeatures(Operator):
    """Returns, for each row of a drafter's pass, the feature that its parent left."""

    name = "load_features"
    reads_state = True
    width: int

    @property
    def inputs(self) -> Operands:
        return {"features": draft_features(self.width)}

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.width)}


@dataclass(frozen=True)
class StoreFeatures(Operator):
    """Saves each row of a drafter's pass for that node's children."""

    name = "store_features"
    reads_state = True
    width: int

    @property
    def inputs(self) -> Operands:
        return {"x": rows_of(self.width), "features": draft_features(self.width, updated=True)}


@dataclass(frozen=True)
class FollowAccepted(Operator):
    """After a commit, pairs each kept row with the token that follows it, and takes the other rows' cells away."""

    name = "follow_accepted"
    updates_state = ("row_place", "row_token")
