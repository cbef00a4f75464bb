"""Plans the depth-first walk that a state update takes over a draft tree."""

from tvm import tirx

from gorgon.formats.state import PAGE
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, Index, equal, select
from gorgon.tir_kernels.ops.recurrent import PlanWalks, Visit

WORK_ARRAYS = 5  # that `plan_walk` needs, each with an integer per node


def plan_walks(k: Builder, op: PlanWalks) -> None:
    s = k.state
    sequences = k.scalar("sequences")
    visits = k.operand("visits")
    lines = k.operand("lines")
    work = k.scratch("int32", WORK_ARRAYS, PAGE)
    chain_rows = k.register(0)
    with k.loop(sequences) as entry:
        root = k.let(s.root_row[entry])
        size = k.let(s.tree_size[entry])
        plan_walk(k, s.row_parent.view(root, shape=(PAGE,)), root, size, visits_from(visits, root), work)
        chain_rows.value = chain_rows.value + s.batch_chain[entry]
        with k.thread_loop(root + 1 - s.batch_chain[entry], root + size) as row:
            lines[row] = select(row > root, row - chain_rows.value, -1)


def visits_from(visits: Array, root: Expr) -> Array:
    """Returns the visits of the tree whose root has that row."""
    return visits.view(root, shape=(PAGE, len(Visit)))


def plan_walk(k: Builder, parents: Array, root: Index, size: Expr, visits: Array, work: Array) -> None:
    """Orders the nodes below the root depth first, as `visits[1:size]`.

    Node i's parent is node `parents[i] - root`, an earlier one. A backward pass sizes the subtrees, and a forward pass
    gives each its run of turns. The largest child comes last and takes its parent's place on the stack.
    """
    subtree_size = work.view(0)
    largest_child = work.view(1)
    stack_height = work.view(2)
    next_turn = work.view(3)  # that a node's next child gets
    end_turn = work.view(4)  # one past the last of its subtree

    with k.loop(size) as node:
        subtree_size[node] = 1
        largest_child[node] = 0
    with k.loop(1, size) as step:
        node = k.let(size - step)
        parent = k.let(parents[node] - root)
        with k.when(tirx.any(largest_child[parent] < 1, subtree_size[node] > subtree_size[largest_child[parent]])):
            largest_child[parent] = node
        subtree_size[parent] = subtree_size[parent] + subtree_size[node]

    stack_height[0] = 0
    next_turn[0] = 1
    end_turn[0] = size
    with k.loop(1, size) as node:
        parent = k.let(parents[node] - root)
        is_last = k.let(equal(largest_child[parent], node))
        turn = k.let(select(is_last, end_turn[parent] - subtree_size[node], next_turn[parent]))
        next_turn[parent] = next_turn[parent] + select(is_last, 0, subtree_size[node])
        stack_height[node] = stack_height[parent] + select(is_last, 0, 1)
        next_turn[node] = turn + 1
        end_turn[node] = turn + subtree_size[node]
        visits[turn, Visit.NODE] = node
        visits[turn, Visit.OLD] = stack_height[parent]
        visits[turn, Visit.NEW] = stack_height[node]
