"""How a drafter that starts from the target's hidden states hands a feature vector from each node to its children."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gorgon.formats.state import PAGE, Node, Place
from gorgon.tir_kernels.ops.base import Arrays, Operand, Operands, Operator, rows_of
from gorgon.tir_kernels.ops.step import Step


def draft_features(width: int, updated: bool = False) -> Operand:
    """Returns, by slot: the feature that the target left for the root, then the drafter's after each expansion."""
    return Operand(("max_sequences", 1 + PAGE, width), updated=updated)


def _left_by(step: Step, entry: int, node: int) -> tuple[int, int]:
    """Returns where the feature lies that a node leaves for its children. The root's parent, -1, is the target."""
    index = 0 if node < 0 else 1 + step.nodes[entry, node, Node.EXPANSION]
    return step.batch_slot[entry], index


@dataclass(frozen=True)
class KeepRootFeatures(Operator):
    """After a commit, saves the row of `x` that produced each sequence's newest token."""

    name = "keep_root_features"
    reads_state = True
    width: int

    @property
    def inputs(self) -> Operands:
        return {"x": rows_of(self.width), "features": draft_features(self.width, updated=True)}

    def reference(self, step: Step, x: np.ndarray, features: np.ndarray) -> Arrays:
        for entry in range(step.sequences):
            if path := step.accepted_path(entry):
                features[_left_by(step, entry, -1)] = x[path[-1]]
        return {}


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

    def reference(self, step: Step, features: np.ndarray) -> Arrays:
        result = np.empty((step.rows, self.width), np.float32)
        for row, entry in enumerate(step.output_entry[: step.rows]):
            parent = step.nodes[entry, step.row_node[row], Node.PARENT]
            result[row] = features[_left_by(step, entry, parent)]
        return {"result": result}


@dataclass(frozen=True)
class StoreFeatures(Operator):
    """Saves each row of a drafter's pass for that node's children."""

    name = "store_features"
    reads_state = True
    width: int

    @property
    def inputs(self) -> Operands:
        return {"x": rows_of(self.width), "features": draft_features(self.width, updated=True)}

    def reference(self, step: Step, x: np.ndarray, features: np.ndarray) -> Arrays:
        for row, entry in enumerate(step.output_entry[: step.rows]):
            features[_left_by(step, entry, step.row_node[row])] = x[row]
        return {}


@dataclass(frozen=True)
class FollowAccepted(Operator):
    """After a commit, pairs each kept row with the token that follows it, and takes the other rows' cells away."""

    name = "follow_accepted"
    updates_state = ("row_place", "row_token")

    def reference(self, step: Step) -> Arrays:
        accepted = {row for entry in range(step.sequences) for row in step.accepted_path(entry)}
        for row, place in enumerate(step.row_place[: step.rows]):
            if step.row_parent[row] < 0 or row in accepted:
                place[Place.CELL] = place[Place.POSITION]
                step.row_token[row] = step.tokens[place[Place.SLOT], place[Place.POSITION] + 1]
            else:
                place[Place.CELL] = -1
        return {}


@dataclass(frozen=True)
class PlaceNodes(Operator):
    """Sets where the rows of a drafter's pass stand for the operators that follow, if it reads the target's K/V.

    root  Each stands at its tree's root, for RoPE.
    text  Each stands just before that, so attention shows it all that the target has stored.
    own   Each stands where it was laid out, with a shift of one.
    """

    name = "place_nodes"
    updates_state = ("row_place",)
    view: Literal["root", "text", "own"]

    @property
    def label(self) -> str:
        return f"place_nodes_{self.view}"

    def reference(self, step: Step) -> Arrays:
        rows = slice(step.rows)
        depths = step.nodes[step.output_entry[rows], step.row_node[rows], Node.DEPTH]
        offsets = {"root": 0, "text": -1, "own": depths - 1}[self.view]
        step.row_place[rows, Place.POSITION] = step.row_place[rows, Place.SHARED] + offsets
        return {}
