"""State updates over draft trees.

A step's chain is always accepted, so `StateUpdate` moves each sequence's state to the root of its tree. Draft nodes
branch from there and leave only their records behind, in a journal from which `CommitState` applies the accepted path.
"""

from dataclasses import dataclass
from enum import IntEnum

from gorgon.tir_kernels.ops.base import UNITS, Operand, Operands, Operator, rows_of
from gorgon.tir_kernels.ops.rows import ColumnSlice
from gorgon.tir_kernels.ops.rules import Rule


class Visit(IntEnum):
    """One step of a depth-first walk over a tree, whose states lie on a stack. The root's starts at the bottom."""

    NODE = 0
    OLD = 1  # where on the stack the parent's state is
    NEW = 2  # and where the node's goes


_VISITS = Operand(("rows", len(Visit)), "int32")
_LINES = Operand(("rows",), "int32")


@dataclass(frozen=True)
class PlanWalks(Operator):
    """Plans, once for all layers, the walk over each tree and the use of the journal.

    A tree's visits are the entries of `visits` that follow its root's row; all others are undefined. Among siblings
    the largest subtree comes last and overwrites its parent's state, so a chain needs one place on the stack and a
    tree a logarithmic number. `lines` has each draft row's line in the journal, and -1 for the other rows.
    """

    name = "plan_walks"
    reads_state = True

    @property
    def outputs(self) -> Operands:
        return {"visits": _VISITS, "lines": _LINES}


def recurrent_states(rule: Rule) -> Operand:
    """Returns the states that `state_table` indexes."""
    return Operand((UNITS, rule.heads, rule.depth, rule.width), updated=True, opaque=True)


def journal(rule: Rule, updated: bool = False) -> Operand:
    return Operand(("max_outputs", rule.update_size), updated=updated, opaque=True)


def rule_weights(rule: Rule) -> Operands:
    return {name: Operand((size,)) for name, size in rule.weights.items()}


@dataclass(frozen=True)
class StateUpdate(Operator):
    """Returns every row's output under `rule`, each from the state that its ancestors leave.

    A sequence that starts at position 0 starts from zeros, whatever its state holds.
    """

    name = "state_update"
    reads_state = True
    rule: Rule
    slices: tuple[ColumnSlice, ...]  # in the order of the rule's inputs

    @property
    def input_slices(self) -> dict[str, ColumnSlice]:
        return dict(zip(self.rule.inputs, self.slices, strict=True))

    @property
    def inputs(self) -> Operands:
        return {
            **{name: rows_of(columns.tensor_width) for name, columns in self.input_slices.items()},
            **rule_weights(self.rule),
            "visits": _VISITS,
            "lines": _LINES,
            "states": recurrent_states(self.rule),
            "journal": journal(self.rule, updated=True),
        }

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.rule.columns)}

    @property
    def label(self) -> str:
        return self.rule.label


@dataclass(frozen=True)
class CommitState(Operator):
    """Moves each sequence's state from the root to the end of its accepted path. It follows every `StateUpdate`."""

    name = "commit_state"
    reads_state = True
    rule: Rule

    @property
    def inputs(self) -> Operands:
        return {
            **rule_weights(self.rule),
            "lines": _LINES,
            "states": recurrent_states(self.rule),
            "journal": journal(self.rule),
        }

    @property
    def label(self) -> str:
        return f"commit_{self.rule.label}"
