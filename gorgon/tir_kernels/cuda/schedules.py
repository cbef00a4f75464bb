"""For each kernel that a model may call, its schedule on a GPU."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gorgon.formats.state import PAGE
from gorgon.tir_kernels.cpu import (
    acceptance,
    attention,
    drafting,
    experts,
    gating,
    group_norm,
    kv_cache,
    matmul,
    norm,
    packing,
    recurrent_state,
    rows,
)
from gorgon.tir_kernels.cpu.recurrence import Rule
from gorgon.tir_kernels.cuda import acceptance as gpu_acceptance
from gorgon.tir_kernels.cuda import attention as gpu_attention
from gorgon.tir_kernels.cuda import drafting as gpu_drafting
from gorgon.tir_kernels.cuda import experts as gpu_experts
from gorgon.tir_kernels.cuda import gating as gpu_gating
from gorgon.tir_kernels.cuda import kv_cache as gpu_kv_cache
from gorgon.tir_kernels.cuda import matmul as gpu_matmul
from gorgon.tir_kernels.cuda import norm as gpu_norm
from gorgon.tir_kernels.cuda import packing as gpu_packing
from gorgon.tir_kernels.cuda import recurrent_state as gpu_recurrent_state
from gorgon.tir_kernels.cuda import rows as gpu_rows
from gorgon.tir_kernels.cuda.builder import WARP
from gorgon.tir_kernels.cuda.gpu import Gpu
from gorgon.tir_kernels.cuda.layout import cell_size, row_words
from gorgon.tir_kernels.dsl.builder import Expr, Kernel
from gorgon.tir_kernels.portable import tree

# These take the GPU, and then the same options.
_OWN: dict[Callable[..., Kernel], Callable[..., Kernel]] = {
    acceptance.accept: gpu_acceptance.accept,
    attention.attention: gpu_attention.attention,
    drafting.propose: gpu_drafting.propose,
    experts.combine: gpu_experts.combine,
    experts.dispatch: gpu_experts.dispatch,
    experts.down: gpu_experts.down,
    experts.up: gpu_experts.up,
    gating.top_k: gpu_gating.top_k,
    group_norm.group_norm: gpu_norm.group_norm,
    kv_cache.keep_accepted: gpu_kv_cache.keep_accepted,
    kv_cache.rotate_and_store: gpu_kv_cache.rotate_and_store,
    matmul.matmul: gpu_matmul.matmul,
    norm.layer_norm: functools.partial(gpu_norm.norm, centred=True),
    norm.rms_norm: functools.partial(gpu_norm.norm, centred=False),
    packing.pack: gpu_packing.pack,
    recurrent_state.replay: gpu_recurrent_state.replay,
    recurrent_state.scan: gpu_recurrent_state.scan,
    rows.embed: gpu_rows.embed,
    rows.rescale: gpu_rows.rescale,
}
# These run as they are, by teams of that many threads.
_SHARED: dict[Callable[..., Kernel], int] = {
    acceptance.record_accepted: WARP,
    drafting.follow_accepted: 256,
    drafting.keep_root_states: 1024,
    drafting.load_states: 1024,
    drafting.store_states: 1024,
    kv_cache.gate_heads: 256,
    kv_cache.rotation: 64,
    recurrent_state.plan_drafts: WARP,
    rows.add: 1024,
    rows.concat: 1024,
    rows.gather_outputs: 1024,
    tree.choose: WARP,
    tree.grow: WARP,
    tree.plant: WARP,
}


@dataclass(frozen=True)
class Schedules:
    """Stands where a CPU's instruction set does."""

    gpu: Gpu

    def kernel(self, make: Callable[..., Kernel], *options: Any) -> Kernel:
        if make in _SHARED:
            return make(*options, builder=functools.partial(self.gpu.builder, team=_SHARED[make]))
        return _OWN[make](self.gpu, *(option for option in options if option is not self))

    def packed_type(self, rows: Expr, size: int, quantized: bool) -> tuple[str, tuple[Expr, ...]]:
        """Memory is planned for the most rows, which make whole tiles."""
        return "int32", (1, rows, row_words(size))

    def unit_shape(self, rule: Rule) -> tuple[int, ...]:
        return gpu_recurrent_state.unit_shape(rule)

    def page_shape(self, shape: kv_cache.CacheShape) -> tuple[int, ...]:
        return *shape.page_shape[:-1], PAGE * cell_size(shape)
