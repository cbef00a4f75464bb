"""State updates over draft trees.

A step's chain is always accepted, so `StateUpdate` moves each sequence's state to the root of its tree. Draft nodes
branch from there and leave only their records behind, in a journal from which `CommitState` applies the accepted path.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from gorgon.tir_kernels.ops.base import UNITS, Arrays, Operand, Operands, Operator, rows_of
from gorgon.tir_kernels.ops.rows import ColumnSlice
from gorgon.tir_kernels.ops.rules import Rule
from gorgon.tir_kernels.ops.step import Step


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
    tree a logarithmic number. `lines` has each draft row's line in the journal, and -1 for the other rows. A line
    counts the rows before it that are in no chain, so it stays the same when a host cuts an earlier tree short.
    """

    name = "plan_walks"
    reads_state = True

    @property
    def outputs(self) -> Operands:
        return {"visits": _VISITS, "lines": _LINES}

    def reference(self, step: Step) -> Arrays:
        visits = np.ma.masked_all((step.rows, len(Visit)), np.int32)
        lines = np.ma.masked_all(step.rows, np.int32)
        chain_rows = 0
        for entry in range(step.sequences):
            root = step.root_row[entry]
            for turn, visit in enumerate(_walk(step, entry, root, height=0), start=1):
                visits[root + turn] = visit
            chain_rows += step.batch_chain[entry]
            lines[step.chain_rows(entry)] = -1
            for row in step.draft_rows(entry):
                lines[row] = row - chain_rows
        return {"visits": visits, "lines": lines}


def _walk(step: Step, entry: int, row: int, height: int) -> Iterator[tuple[int, int, int]]:
    """Yields the visits below a row whose state lies at that height of the stack."""
    children = step.children(entry, row)
    if not children:
        return
    largest = max(children, key=lambda child: (_subtree_size(step, entry, child), child))
    children.remove(largest)
    for child in [*children, largest]:
        new_height = height if child == largest else height + 1
        yield child - step.root_row[entry], height, new_height
        yield from _walk(step, entry, child, new_height)


def _subtree_size(step: Step, entry: int, row: int) -> int:
    return 1 + sum(_subtree_size(step, entry, child) for child in step.children(entry, row))


def recurrent_states(rule: Rule) -> Operand:
    """Returns the states that `state_table` indexes."""
    return Operand((UNITS, rule.heads, rule.d_state, rule.width), updated=True, opaque=True)


def journal(rule: Rule, updated: bool = False) -> Operand:
    """Returns a line for each draft row. In the references, a line starts with the token's `update_inputs`."""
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

    def reference(
        self,
        step: Step,
        visits: np.ndarray,
        lines: np.ndarray,
        states: np.ndarray,
        journal: np.ndarray,
        **inputs: np.ndarray,
    ) -> Arrays:
        """The order of `visits` serves only the kernels: any order with parents first has the same result."""
        rule = self.rule
        weights = {name: inputs[name] for name in rule.weights}
        by_row = {name: part.take(inputs[name], rule.inputs[name]) for name, part in self.input_slices.items()}
        result = np.empty((step.rows, rule.columns))

        def run(row: int, old: np.ndarray) -> np.ndarray:
            token = {name: rows[row].astype(float) for name, rows in by_row.items()}
            new = rule.advance(old, token, weights)
            result[row] = rule.output(old, new, token, weights).ravel()
            if lines[row] >= 0:
                line = np.concatenate([token[name] for name in rule.update_inputs])
                journal[lines[row], : len(line)] = line
            return new

        for entry in range(step.sequences):
            unit = step.state_table[step.batch_slot[entry]]
            state = states[unit] if step.batch_start[entry] > 0 else np.zeros_like(states[unit])
            for row in step.chain_rows(entry):
                state = run(row, state)
            states[unit] = state
            left_by = {step.root_row[entry]: state}
            for row in step.draft_rows(entry):
                left_by[row] = run(row, left_by[step.row_parent[row]])
        return {"result": result}


@dataclass(frozen=True)
class CommitState(Operator):
    """Moves each sequence's state from the root to the end of its accepted path. It follows every `StateUpdate`.

    A back end whose schedules have `commit_layers` above 1 may be given that many layers at once.
    """

    name = "commit_state"
    reads_state = True
    rule: Rule
    layers: int = 1

    @property
    def layer_inputs(self) -> Operands:
        """The inputs that each layer has, under the names of the first."""
        return {**rule_weights(self.rule), "states": recurrent_states(self.rule), "journal": journal(self.rule)}

    @property
    def layer_names(self) -> list[dict[str, str]]:
        """For each layer, what the operator calls each of its `layer_inputs`."""
        suffixes = ["", *(f"_{layer}" for layer in range(1, self.layers))]
        return [{name: name + suffix for name in self.layer_inputs} for suffix in suffixes]

    @property
    def inputs(self) -> Operands:
        own = {names[name]: operand for names in self.layer_names for name, operand in self.layer_inputs.items()}
        return {"lines": _LINES, **own}

    @property
    def label(self) -> str:
        return f"commit_{self.rule.label}"

    def reference(self, step: Step, lines: np.ndarray, **inputs: np.ndarray) -> Arrays:
        for names in self.layer_names:
            self._commit_layer(step, lines, **{name: inputs[own] for name, own in names.items()})
        return {}

    def _commit_layer(
        self, step: Step, lines: np.ndarray, states: np.ndarray, journal: np.ndarray, **weights: np.ndarray
    ) -> None:
        rule = self.rule
        ends = np.cumsum([rule.inputs[name] for name in rule.update_inputs])
        for entry in range(step.sequences):
            unit = step.state_table[step.batch_slot[entry]]
            for row in step.accepted_path(entry)[1:]:
                *parts, _padding = np.split(journal[lines[row]].astype(float), ends)
                token = dict(zip(rule.update_inputs, parts, strict=True))
                states[unit] = rule.advance(states[unit], token, weights)
