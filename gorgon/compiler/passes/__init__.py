"""From imported Relax to TIR that runs without a VM."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax

from gorgon.compiler.backends.cpu.driver import lower_to_driver
from gorgon.compiler.backends.cuda.launches import lower_to_launches
from gorgon.compiler.graph import Target
from gorgon.compiler.passes.fusion import fuse_add_rms_norm, fuse_dequantize_matmul_epilogue, fuse_rms_norm_packing
from gorgon.compiler.passes.kernels import select_kernels
from gorgon.tir_kernels.cuda.schedules import Schedules


def pipeline(isa: Target, table: Mapping[str, int], prefix: str = "") -> list[Any]:
    """`table` gives each of the host's tensors its place in the pointer table; `prefix` starts each symbol."""
    return [
        fuse_dequantize_matmul_epilogue(isa.packed_type),
        fuse_rms_norm_packing(),
        fuse_add_rms_norm(),
        select_kernels(isa),
        relax.transform.ToNonDataflow(),
        relax.transform.RemovePurityChecking(),
        relax.transform.CallTIRRewrite(),
        relax.transform.StaticPlanBlockMemory(),
        lower_to_launches(isa.gpu.capacity) if isinstance(isa, Schedules) else lower_to_driver(table, prefix),
    ]


def lower(module: Any, isa: Target, table: Mapping[str, int], prefix: str = "") -> Any:
    return tvm.transform.Sequential(pipeline(isa, table, prefix))(module)
