"""Chooses the kernels of a state update by its rule."""

from gorgon.tir_kernels.gpu import convolution, linear_scan, record_scan
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.mamba1 import Mamba1Scan
from gorgon.tir_kernels.gpu.rwkv import Wkv6Scan, Wkv7Scan
from gorgon.tir_kernels.ops.recurrent import CommitState, StateUpdate
from gorgon.tir_kernels.ops.rules import CausalConvolution, DeltaRule, Rule, SelectiveUpdate
from gorgon.tir_kernels.ops.rwkv_rules import Wkv6, Wkv7

# For the rules whose decay differs within a head.
_RECORD_SCANS: dict[type[Rule], type[record_scan.RecordScan]] = {
    SelectiveUpdate: Mamba1Scan,
    Wkv6: Wkv6Scan,
    Wkv7: Wkv7Scan,
}


def state_update(k: GpuBuilder, op: StateUpdate) -> None:
    match op.rule:
        case CausalConvolution():
            convolution.state_update(k, op, op.rule)
        case SelectiveUpdate(per_head=True) | DeltaRule():
            linear_scan.state_update(k, op, op.rule)
        case _:
            record_scan.state_update(k, op, _RECORD_SCANS[type(op.rule)])


def commit_state(k: GpuBuilder, op: CommitState) -> None:
    match op.rule:
        case CausalConvolution():
            convolution.commit_state(k, op, op.rule)
        case SelectiveUpdate(per_head=True) | DeltaRule():
            linear_scan.commit_state(k, op, op.rule)
        case _:
            record_scan.commit_state(k, op, _RECORD_SCANS[type(op.rule)])
