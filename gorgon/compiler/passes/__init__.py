"""From imported Relax to calls of TIR kernels on planned memory. A back end's own pass then ends the pipeline."""

from collections.abc import Collection, Iterable
from typing import Any

import tvm_ffi
from tvm import relax

from gorgon.compiler import plugins
from gorgon.compiler.dump import IrDump
from gorgon.compiler.passes import fusion
from gorgon.compiler.passes.commits import batch_commits
from gorgon.compiler.passes.kernels import select_kernels
from gorgon.compiler.passes.recognition import recognize_operators
from gorgon.errors import GorgonError
from gorgon.tir_kernels.schedules import Schedules

tvm_ffi.register_error(GorgonError)  # otherwise one that a pass raises comes back from TVM as a RuntimeError


def graph_passes(skipped: Collection[str] = ()) -> list[Any]:
    """Returns the passes that do not depend on the target. Any but the last may be skipped, which costs only speed."""
    optional = [
        *(plugins.load(each)() for each in plugins.registered(plugins.PASSES).values()),
        recognize_operators(),
        fusion.fuse_dequantize_matmul(),
        fusion.fuse_matmul_epilogue(),
        fusion.fuse_norm_packing(),
        fusion.fuse_attention_packing(),
        fusion.fuse_add_norm(),
    ]
    names = [str(each.info.name) for each in optional]
    for name in skipped:
        if name not in names:
            raise GorgonError(f"there is no optional pass {name!r}; give one of {', '.join(names)}")
    return [*(each for each in optional if each.info.name not in skipped), relax.transform.LegalizeOps()]


def kernel_passes(schedules: Schedules) -> list[Any]:
    """Returns the passes that apply a back end's schedules, and then TVM's own that make storage explicit."""
    return [
        *([batch_commits(schedules.commit_layers)] if schedules.commit_layers > 1 else []),
        select_kernels(schedules),
        relax.transform.ToNonDataflow(),
        relax.transform.RemovePurityChecking(),
        relax.transform.CallTIRRewrite(),
        relax.transform.StaticPlanBlockMemory(),
    ]


def run(passes: Iterable[Any], module: Any, dump: IrDump) -> Any:
    for each in passes:
        module = each(module)
        dump.module(str(each.info.name), module)
    return module
