"""Chooses the kernels of a state update by its rule."""

from gorgon.tir_kernels.gpu import convolution, linear_scan, mamba1
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.ops.recurrent import CommitState, StateUpdate
from gorgon.tir_kernels.ops.rules import CausalConvolution, DeltaRule, SelectiveUpdate


def state_update(k: GpuBuilder, op: StateUpdate) -> None:
    match op.rule:
        case CausalConvolution():
            convolution.state_update(k, op, op.rule)
        case SelectiveUpdate(per_head=False):
            mamba1.state_update(k, op, op.rule)
        case SelectiveUpdate() | DeltaRule():
            linear_scan.state_update(k, op, op.rule)
        case _:
            raise NotImplementedError(f"the rule {op.rule.name} has no scan on a GPU")


def commit_state(k: GpuBuilder, op: CommitState) -> None:
    match op.rule:
        case CausalConvolution():
            convolution.commit_state(k, op, op.rule)
        case SelectiveUpdate(per_head=False):
            mamba1.commit_state(k, op, op.rule)
        case SelectiveUpdate() | DeltaRule():
            linear_scan.commit_state(k, op, op.rule)
        case _:
            raise NotImplementedError(f"the rule {op.rule.name} has no commit on a GPU")
