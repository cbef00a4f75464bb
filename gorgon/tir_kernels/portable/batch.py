"""Lays out the rows of a forward pass, for the target or a drafter."""

from tvm import tirx

from gorgon.formats.state import PAGE, Node, Place
from gorgon.tir_kernels.dsl.builder import Builder, Expr
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.dsl.vector import equal
from gorgon.tir_kernels.portable.candidates import Candidates


class BatchWriter:
    """`shift` is how far positions lag the text: 1 for a drafter that pairs a feature with the next token."""

    def __init__(self, k: Builder, s: State, shift: int = 0) -> None:
        self.k, self.s, self.shift = k, s, shift
        for counter in (s.row_count, s.output_count, s.tile_count, s.tile_start):
            counter[0] = 0

    def add_chain(self, tree: Candidates, start: Expr, outputs: Expr) -> None:
        """The sequence's tokens from `start` to its root, of which the last `outputs` get logits."""
        with self.k.loop(start, tree.root_position + 1) as position:
            own = position - self.shift
            row = self._add_row(tree, self.s.tokens[tree.slot, position], -1, 0, (own, own, own + 1))
            with self.k.when(position > tree.root_position - outputs):
                self._add_output(tree, row)

    def add_node(self, tree: Candidates, node: Expr, order: Node, parent_row: Expr = -1) -> None:
        """A draft node. It and its ancestors lie `order` cells after the root."""
        k, nodes, root = self.k, tree.nodes, tree.root_position - self.shift
        depth = k.let(nodes[node, Node.DEPTH])
        place = (root + depth, root + nodes[node, order], root + 1)
        row = self._add_row(tree, nodes[node, Node.TOKEN], parent_row, node, place)
        ancestor = k.register(node)
        with k.loop(depth) as step:
            self.s.row_place[row, Place.PATH + depth - 1 - step] = root + nodes[ancestor.value, order]
            ancestor.value = nodes[ancestor.value, Node.PARENT]
        self._add_output(tree, row)

    def _add_row(self, tree: Candidates, token: Expr, parent: Expr, node: Expr, place: tuple[Expr, Expr, Expr]) -> Expr:
        k, s = self.k, self.s
        row = k.let(s.row_count[0])
        s.row_token[row], s.row_parent[row], s.row_node[row] = token, parent, node
        for field, value in zip(
            (Place.SLOT, Place.POSITION, Place.CELL, Place.SHARED), (tree.slot, *place), strict=True
        ):
            s.row_place[row, field] = value
        opened = k.let(s.tile_start[tirx.max(s.tile_count[0] - 1, 0)])
        with k.when(
            tirx.any(row < 1, row - opened >= PAGE, tirx.Not(equal(s.row_place[opened, Place.SLOT], tree.slot)))
        ):
            s.tile_count[0] = s.tile_count[0] + 1
        s.row_count[0] = row + 1
        s.tile_start[s.tile_count[0]] = row + 1
        return row

    def _add_output(self, tree: Candidates, row: Expr) -> None:
        output = self.k.let(self.s.output_count[0])
        self.s.output_row[output], self.s.output_entry[output] = row, tree.entry
        self.s.output_count[0] = output + 1
