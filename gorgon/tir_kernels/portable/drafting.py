"""Moves feature vectors between a drafter's passes, with a task for each row."""

from tvm import tirx

from gorgon.formats.state import Node, Place
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.vector import copy
from gorgon.tir_kernels.ops.drafting import FollowAccepted, KeepRootFeatures, LoadFeatures, PlaceNodes, StoreFeatures


def keep_root_features(k: Builder, op: KeepRootFeatures) -> None:
    s = k.state
    sequences = k.scalar("sequences")
    x = k.operand("x")
    features = k.operand("features")
    with k.each_row(sequences) as entry, k.when(s.accepted_count[entry] > 0):
        row = s.accepted_rows[entry, s.accepted_count[entry] - 1]
        copy(k, x.view(row), features.view(s.batch_slot[entry], 0), op.width)


def load_features(k: Builder, op: LoadFeatures) -> None:
    s = k.state
    features = k.operand("features")
    result = k.operand("result")
    with k.each_row(k.scalar("rows")) as row:
        entry = k.let(s.output_entry[row])
        parent = k.let(s.nodes[entry, s.row_node[row], Node.PARENT])
        index = tirx.if_then_else(parent < 0, 0, s.nodes[entry, parent, Node.EXPANSION] + 1)
        copy(k, features.view(s.batch_slot[entry], index), result.view(row), op.width)


def store_features(k: Builder, op: StoreFeatures) -> None:
    s = k.state
    x = k.operand("x")
    features = k.operand("features")
    with k.each_row(k.scalar("rows")) as row:
        entry = k.let(s.output_entry[row])
        index = s.nodes[entry, s.row_node[row], Node.EXPANSION] + 1
        copy(k, x.view(row), features.view(s.batch_slot[entry], index), op.width)


def follow_accepted(k: Builder, op: FollowAccepted) -> None:
    s = k.state
    rows = k.scalar("rows")
    sequences = k.scalar("sequences")
    with k.thread_loop(rows) as row, k.when(s.row_parent[row] >= 0):
        s.row_place[row, Place.CELL] = -1
    with k.thread_loop(sequences) as entry, k.loop(s.accepted_count[entry]) as depth:
        place = s.row_place.view(s.accepted_rows[entry, depth])
        place[Place.CELL] = place[Place.POSITION]
    with k.thread_loop(rows) as row, k.when(s.row_place[row, Place.CELL] >= 0):
        s.row_token[row] = s.tokens[s.row_place[row, Place.SLOT], s.row_place[row, Place.POSITION] + 1]


def place_nodes(k: Builder, op: PlaceNodes) -> None:
    s = k.state
    with k.thread_loop(k.scalar("rows")) as row:
        position = s.row_place[row, Place.SHARED] - int(op.view != "root")
        if op.view == "own":
            position = position + s.nodes[s.output_entry[row], s.row_node[row], Node.DEPTH]
        s.row_place[row, Place.POSITION] = position
