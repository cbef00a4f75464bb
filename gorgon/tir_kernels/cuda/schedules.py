"""CUDA's schedule for each operator."""

from typing import ClassVar

from gorgon.formats.state import Capacity
from gorgon.tir_kernels.cuda import (
    acceptance,
    attention,
    drafting,
    experts,
    gating,
    kv_cache,
    matmul,
    norm,
    packing,
    recurrent_state,
    rows,
)
from gorgon.tir_kernels.cuda.architectures import Architecture
from gorgon.tir_kernels.cuda.builder import WARP, GpuBuilder
from gorgon.tir_kernels.ops.attention import CommitKv, PagedAttention, RopeAndStore, RopeTable
from gorgon.tir_kernels.ops.base import Operator
from gorgon.tir_kernels.ops.drafting import KeepRootFeatures, LoadFeatures, StoreFeatures
from gorgon.tir_kernels.ops.experts import ExpertMatmul, TopKGating
from gorgon.tir_kernels.ops.linear import Embed, Matmul, PackInput
from gorgon.tir_kernels.ops.norms import GroupNorm, Norm
from gorgon.tir_kernels.ops.recurrent import CommitState, PlanWalks, StateUpdate
from gorgon.tir_kernels.ops.rows import Add, Concat, GatherOutputs, Rescale
from gorgon.tir_kernels.ops.sampling import Accept, Propose
from gorgon.tir_kernels.ops.trees import Choose, Grow, Plant, RecordAccepted
from gorgon.tir_kernels.portable.schedules import PORTABLE
from gorgon.tir_kernels.schedules import Schedule, Schedules

# The threads of a block that runs a portable kernel, where they are not the builder's default.
_THREADS: dict[type[Operator], int] = {
    **dict.fromkeys([Plant, Grow, Choose, RecordAccepted, PlanWalks], WARP),
    RopeTable: 64,
    **dict.fromkeys([KeepRootFeatures, LoadFeatures, StoreFeatures, Add, Concat, GatherOutputs], 1024),
}


class CudaSchedules(Schedules):
    table: ClassVar[dict[type[Operator], Schedule]] = {
        **PORTABLE,
        Accept: acceptance.accept,
        CommitKv: kv_cache.commit_kv,
        CommitState: recurrent_state.commit_state,
        Embed: rows.embed,
        ExpertMatmul: (experts.dispatch, experts.up, experts.down, experts.combine),
        GroupNorm: norm.group_norm,
        Matmul: matmul.matmul,
        Norm: norm.norm,
        PackInput: packing.pack_input,
        PagedAttention: attention.paged_attention,
        Propose: drafting.propose,
        Rescale: rows.rescale,
        RopeAndStore: kv_cache.rope_and_store,
        StateUpdate: recurrent_state.state_update,
        TopKGating: gating.topk_gating,
    }

    def __init__(self, architecture: Architecture, capacity: Capacity) -> None:
        super().__init__(capacity)
        self.architecture = architecture

    def builder(self, name: str, operator: Operator | None = None) -> GpuBuilder:
        builder = GpuBuilder(name, self.architecture, self.capacity, operator)
        builder.thread_count = _THREADS.get(type(operator), builder.thread_count)
        return builder
