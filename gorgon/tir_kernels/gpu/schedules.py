"""The schedules that any GPU can run. A back end adds those of the matmuls and of attention."""

from functools import partial
from typing import ClassVar

from gorgon.formats.state import Capacity
from gorgon.tir_kernels.gpu import (
    acceptance,
    centroids,
    drafting,
    embedding,
    gating,
    kv_cache,
    logprobs,
    norm,
    packing,
    rows,
    state_update,
    walks,
)
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.limits import MAX_BLOCK_THREADS, WARP, GpuLimits
from gorgon.tir_kernels.gpu.rwkv import block_for_each_head
from gorgon.tir_kernels.ops.attention import CommitKv, RopeAndStore
from gorgon.tir_kernels.ops.base import Operator
from gorgon.tir_kernels.ops.blocks import GrowBlocks, LayOutBlocks
from gorgon.tir_kernels.ops.centroids import CentroidLogits
from gorgon.tir_kernels.ops.drafting import KeepRootFeatures, LoadFeatures, StoreFeatures
from gorgon.tir_kernels.ops.encoder import AxialRopeTable, Lookup, PrepareHeads
from gorgon.tir_kernels.ops.experts import TopKGating
from gorgon.tir_kernels.ops.learned import LearnSuccessors
from gorgon.tir_kernels.ops.linear import Dequantize, Embed, PackInput
from gorgon.tir_kernels.ops.links import GatherSuccessors
from gorgon.tir_kernels.ops.norms import AddNormed, GroupNorm, Norm
from gorgon.tir_kernels.ops.planning import PriceStep, ResetPlanner, ReviewLevel, ReviewStep
from gorgon.tir_kernels.ops.recurrent import CommitState, PlanWalks, StateUpdate
from gorgon.tir_kernels.ops.rope import RopeTable
from gorgon.tir_kernels.ops.rows import Add, Concat, GatherOutputs, Rescale
from gorgon.tir_kernels.ops.rwkv import FinishWkv, MultiplyAdd, PrepareWkv7
from gorgon.tir_kernels.ops.sampling import Accept, Propose
from gorgon.tir_kernels.ops.scoring import ScorePrompt
from gorgon.tir_kernels.ops.trees import Choose, Grow, Plant, RecordAccepted
from gorgon.tir_kernels.portable import blocks, encoder, links, rwkv
from gorgon.tir_kernels.portable.schedules import PORTABLE
from gorgon.tir_kernels.schedules import Schedule, Schedules

# The threads of a block that runs a portable kernel, where they are not the builder's default.
_PORTABLE_THREADS: dict[type[Operator], int] = {
    # These are serial. Each store in lockstep takes two barriers, which cost a single warp little.
    **dict.fromkeys([Plant, Grow, Choose, RecordAccepted, LearnSuccessors], WARP),
    **dict.fromkeys([ResetPlanner, PriceStep, ReviewLevel, ReviewStep], WARP),
    **dict.fromkeys([LayOutBlocks, GrowBlocks], WARP),
    # A head of the usual size has 64 pairs.
    **dict.fromkeys([RopeTable, AxialRopeTable], 64),
    # A single warp sums a head's squares without shared memory.
    PrepareHeads: WARP,
    # These move a whole hidden state with each block.
    **dict.fromkeys([KeepRootFeatures, LoadFeatures, StoreFeatures, Add, AddNormed, GatherOutputs], MAX_BLOCK_THREADS),
    MultiplyAdd: MAX_BLOCK_THREADS,
}


class GpuSchedules(Schedules):
    table: ClassVar[dict[type[Operator], Schedule]] = {
        **PORTABLE,
        Accept: acceptance.accept,
        CentroidLogits: centroids.centroid_logits,
        CommitKv: kv_cache.commit_kv,
        CommitState: state_update.commit_state,
        Concat: rows.concat,
        Dequantize: embedding.dequantize,
        Embed: embedding.embed,
        FinishWkv: partial(rwkv.finish_wkv, each_head=block_for_each_head),
        GatherSuccessors: partial(links.gather_successors, open_table=embedding.open_table),
        GroupNorm: norm.group_norm,
        GrowBlocks: partial(blocks.grow_blocks, open_table=embedding.open_table),
        Lookup: partial(encoder.lookup, open_table=embedding.open_table),
        Norm: norm.norm,
        PackInput: packing.pack_input,
        PlanWalks: walks.plan_walks,
        PrepareWkv7: partial(rwkv.prepare_wkv7, each_head=block_for_each_head),
        Propose: drafting.propose,
        Rescale: rows.rescale,
        RopeAndStore: kv_cache.rope_and_store,
        ScorePrompt: logprobs.score_prompt,
        StateUpdate: state_update.state_update,
        TopKGating: gating.topk_gating,
    }
    builder_class: ClassVar[type[GpuBuilder]] = GpuBuilder
    commit_layers = 16  # a launch costs more than a layer's commit, but each layer adds code and parameters

    def __init__(self, limits: GpuLimits, capacity: Capacity) -> None:
        super().__init__(capacity)
        self.limits = limits

    def builder(self, name: str, operator: Operator | None = None) -> GpuBuilder:
        builder = self.builder_class(name, self.limits, self.capacity, operator)
        if operator and type(operator) in _PORTABLE_THREADS:
            builder.thread_count = _PORTABLE_THREADS[type(operator)]
        return builder
