"""The operators whose kernels are written once, and built by any back end's builder."""

from gorgon.tir_kernels.ops.attention import GateHeads
from gorgon.tir_kernels.ops.base import Operator
from gorgon.tir_kernels.ops.blocks import BlockConvolution, LayOutBlocks, PlaceBlocks
from gorgon.tir_kernels.ops.clamps import Clamp, ClampedGate
from gorgon.tir_kernels.ops.drafting import FollowAccepted, KeepRootFeatures, LoadFeatures, PlaceNodes, StoreFeatures
from gorgon.tir_kernels.ops.encoder import AxialRopeTable, GatherRows, PrepareHeads
from gorgon.tir_kernels.ops.learned import LearnSuccessors, RankSuccessors
from gorgon.tir_kernels.ops.linear import Activate
from gorgon.tir_kernels.ops.norms import AddNormed
from gorgon.tir_kernels.ops.planning import PriceStep, ResetPlanner, ReviewLevel, ReviewStep
from gorgon.tir_kernels.ops.recurrent import PlanWalks
from gorgon.tir_kernels.ops.rope import MRopeTable, RopeTable
from gorgon.tir_kernels.ops.rows import AccumulateSquares, Add, Concat, GatherOutputs, MultiplyColumns
from gorgon.tir_kernels.ops.rwkv import FinishWkv, MultiplyAdd, PrepareWkv7
from gorgon.tir_kernels.ops.supplied import SupplyImageRows
from gorgon.tir_kernels.ops.trees import Choose, Grow, Plant, RecordAccepted
from gorgon.tir_kernels.portable import (
    blocks,
    clamps,
    drafting,
    encoder,
    learning,
    planning,
    rope,
    rows,
    rwkv,
    supplied,
    tree,
    walks,
)
from gorgon.tir_kernels.schedules import Stage

PORTABLE: dict[type[Operator], Stage] = {
    AccumulateSquares: rows.accumulate_squares,
    Activate: rows.activation,
    Add: rows.add,
    AddNormed: rows.add_normed,
    AxialRopeTable: encoder.axial_rope_table,
    BlockConvolution: blocks.block_convolution,
    Choose: tree.choose,
    Clamp: clamps.clamp,
    ClampedGate: clamps.clamped_gate,
    Concat: rows.concat,
    FinishWkv: rwkv.finish_wkv,
    FollowAccepted: drafting.follow_accepted,
    GateHeads: rows.gate_heads,
    GatherOutputs: rows.gather_outputs,
    GatherRows: encoder.gather_rows,
    Grow: tree.grow,
    KeepRootFeatures: drafting.keep_root_features,
    LayOutBlocks: blocks.lay_out_blocks,
    LearnSuccessors: learning.learn_successors,
    LoadFeatures: drafting.load_features,
    MultiplyAdd: rwkv.multiply_add,
    MultiplyColumns: rows.multiply_columns,
    MRopeTable: rope.rope_table,
    PlaceBlocks: blocks.place_blocks,
    PlaceNodes: drafting.place_nodes,
    PlanWalks: walks.plan_walks,
    Plant: tree.plant,
    PrepareWkv7: rwkv.prepare_wkv7,
    PrepareHeads: encoder.prepare_heads,
    PriceStep: planning.price_step,
    RankSuccessors: learning.rank_successors,
    RecordAccepted: tree.record_accepted,
    ResetPlanner: planning.reset_planner,
    ReviewLevel: planning.review_level,
    ReviewStep: planning.review_step,
    RopeTable: rope.rope_table,
    StoreFeatures: drafting.store_features,
    SupplyImageRows: supplied.supply_image_rows,
}
