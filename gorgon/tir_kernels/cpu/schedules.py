"""The CPU's schedule for each operator."""

from functools import partial
from typing import ClassVar

from gorgon.formats.state import Capacity
from gorgon.tir_kernels.cpu import (
    acceptance,
    attention,
    centroids,
    dense_attention,
    drafting,
    embedding,
    experts,
    gating,
    kv_cache,
    logprobs,
    matmul,
    norm,
    packing,
    rows,
    state_update,
)
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.isa import Isa
from gorgon.tir_kernels.ops.attention import CommitKv, PagedAttention, RopeAndStore
from gorgon.tir_kernels.ops.base import Operator
from gorgon.tir_kernels.ops.blocks import GrowBlocks
from gorgon.tir_kernels.ops.centroids import CentroidLogits
from gorgon.tir_kernels.ops.encoder import DenseAttention, Lookup
from gorgon.tir_kernels.ops.experts import ExpertMatmul, TopKGating
from gorgon.tir_kernels.ops.linear import Dequantize, Embed, Matmul, PackInput
from gorgon.tir_kernels.ops.links import GatherSuccessors
from gorgon.tir_kernels.ops.norms import GroupNorm, Norm
from gorgon.tir_kernels.ops.recurrent import CommitState, StateUpdate
from gorgon.tir_kernels.ops.rows import Rescale
from gorgon.tir_kernels.ops.sampling import Accept, Propose
from gorgon.tir_kernels.ops.scoring import ScorePrompt
from gorgon.tir_kernels.portable import blocks, encoder, links
from gorgon.tir_kernels.portable.schedules import PORTABLE
from gorgon.tir_kernels.schedules import Schedule, Schedules


class CpuSchedules(Schedules):
    table: ClassVar[dict[type[Operator], Schedule]] = {
        **PORTABLE,
        Accept: acceptance.accept,
        CentroidLogits: (centroids.pack, centroids.multiply),
        CommitKv: kv_cache.commit_kv,
        CommitState: state_update.commit_state,
        DenseAttention: dense_attention.dense_attention,
        Dequantize: embedding.dequantize,
        Embed: embedding.embed,
        ExpertMatmul: (experts.dispatch, experts.up, experts.down, experts.combine),
        GatherSuccessors: partial(links.gather_successors, open_table=embedding.open_table),
        GroupNorm: norm.group_norm,
        GrowBlocks: partial(blocks.grow_blocks, open_table=embedding.open_table),
        Lookup: partial(encoder.lookup, open_table=embedding.open_table),
        Matmul: matmul.matmul,
        Norm: norm.norm,
        PackInput: packing.pack_input,
        PagedAttention: attention.paged_attention,
        Propose: drafting.propose,
        Rescale: rows.rescale,
        RopeAndStore: kv_cache.rope_and_store,
        ScorePrompt: logprobs.score_prompt,
        StateUpdate: state_update.state_update,
        TopKGating: gating.topk_gating,
    }

    def __init__(self, isa: Isa, capacity: Capacity) -> None:
        super().__init__(capacity)
        self.isa = isa

    def builder(self, name: str, operator: Operator | None = None) -> CpuBuilder:
        return CpuBuilder(name, self.isa, self.capacity, operator)
