"""Plans the depth-first walks over draft trees, with a block for each tree and a thread for each node."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from gorgon.formats.state import PAGE
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, equal, select
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.ops.recurrent import PlanWalks, Visit


def plan_walks(k: GpuBuilder, op: PlanWalks) -> None:
    """An empty launch follows the one that plans, so that even the next kernel may read the plan before it waits."""
    s = k.state
    visits = k.operand("visits")
    lines = k.operand("lines")
    with k.block_for_each("sequences", PAGE) as entry:
        root = k.let(s.root_row[entry])
        size = k.let(s.tree_size[entry])
        own_chains = k.register(0)
        with k.thread_loop(entry + 1) as earlier:
            own_chains.value = own_chains.value + s.batch_chain[earlier]
        chain_rows = k.all_reduce(own_chains.value, operator.add)
        with k.thread_loop(root + 1 - s.batch_chain[entry], root + size) as row:
            lines[row] = select(row > root, row - chain_rows, -1)
        with k.when(size > 1):
            _plan_walk(k, root, size, visits)
    with k.launch([], Grid, WARP):
        pass


def _plan_walk(k: GpuBuilder, root: Expr, size: Expr, visits: Array) -> None:
    """A node's turn and its height on the stack are sums, over its ancestors, of what each adds to its parent's."""
    node = k.thread
    is_draft = k.let(tirx.all(node > 0, node < size))
    parents = k.shared("int32", PAGE)
    subtree_sizes = k.shared("int32", PAGE)
    delays = k.shared("int32", PAGE)  # the turns from the parent's to the node's
    climbs = k.shared("int32", PAGE)  # 0 for the child that takes its parent's place on the stack, and else 1
    parent = k.let(tirx.if_then_else(is_draft, k.state.row_parent[root + node] - root, -1))
    parents[node] = parent
    k.barrier()

    # Children follow their parents, so one pass finds all descendants. Each word has a bit for 32 nodes.
    members = [k.register(select(equal(node >> 5, word), tirx.const(1) << k.lane, 0)) for word in range(PAGE // WARP)]
    subtree_size = k.register(1)
    with k.loop(1, size) as other:
        above = k.let(parents[other])
        joins = k.let(select(above < WARP, members[0].value, members[1].value) >> (above & (WARP - 1)) & 1)
        subtree_size.value = subtree_size.value + joins
        for word, member in enumerate(members):
            member.value = member.value | select(equal(other >> 5, word), joins << (other & (WARP - 1)), 0)
    own_size = subtree_size.value
    subtree_sizes[node] = own_size
    k.barrier()

    # The largest sibling comes last, and the others come in their order.
    largest = k.register(0)  # as its size * PAGE + its node
    before = k.register(0)  # the nodes in the subtrees of earlier siblings
    with k.loop(1, size) as other:
        sibling_size = k.let(select(equal(parents[other], parent), subtree_sizes[other], 0))
        largest.value = tirx.max(largest.value, sibling_size * PAGE + other)
        before.value = before.value + select(other < node, sibling_size, 0)
    last = k.let(largest.value % PAGE)
    with k.when(is_draft):
        in_order = before.value + 1 - select(last < node, largest.value // PAGE, 0)
        delays[node] = select(equal(last, node), subtree_sizes[parent] - own_size, in_order)
        climbs[node] = select(equal(last, node), 0, 1)
    k.barrier()

    with k.when(is_draft):
        turn = k.register(0)
        height = k.register(0)
        with _each_up_to_root(k, parents, node) as ancestor:
            turn.value = turn.value + delays[ancestor]
            height.value = height.value + climbs[ancestor]
        visit = visits.view(root + turn.value)
        visit[Visit.NODE] = node
        visit[Visit.OLD] = height.value - climbs[node]
        visit[Visit.NEW] = height.value


@contextmanager
def _each_up_to_root(k: GpuBuilder, parents: Array, node: Expr) -> Iterator[Expr]:
    """Loops over a node and its ancestors, but for the root."""
    ancestor = k.register(node)
    with k.repeat_while(ancestor.live > 0):
        yield ancestor.value
        ancestor.value = parents[ancestor.value]
