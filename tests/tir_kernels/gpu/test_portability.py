"""The shared GPU kernels are plain TIR, for all the cases of the operator suite, and TVM prints them as Metal too."""

import re
from pathlib import Path

import pytest
import tvm
import tvm_ffi
from tvm import tirx

from gorgon.tir_kernels import gpu
from gorgon.tir_kernels.cuda.architectures import ARCHITECTURES
from gorgon.tir_kernels.cuda.schedules import CudaSchedules
from gorgon.tir_kernels.gpu.launches import device_functions, read_launches
from gorgon.tir_kernels.gpu.limits import GpuLimits
from gorgon.tir_kernels.gpu.schedules import GpuSchedules
from gorgon.tir_kernels.ops.attention import PagedAttention
from gorgon.tir_kernels.ops.encoder import AxialRopeTable, DenseAttention
from gorgon.tir_kernels.ops.experts import ExpertMatmul
from gorgon.tir_kernels.ops.linear import Matmul, PackInput
from gorgon.tir_kernels.ops.rope import MRopeTable, RopeTable
from gorgon.tir_kernels.ops.rows import AccumulateSquares
from gorgon.tir_kernels.ops.sampling import Accept, Propose
from tests.support.cuda.plain import is_shared
from tests.support.programs import CAPACITY
from tests.tir_kernels.ops.cases import default_cases

LIMITS = GpuLimits("any GPU", multiprocessors=40, shared_bytes=64 * 1024, shared_bytes_per_multiprocessor=64 * 1024)


@pytest.fixture(scope="module")
def launches():
    """Each launch of each shared stage, as its operator's class, its description and its device function."""
    capacities = {operator: case.capacity for case in default_cases("cuda") for operator in case.operators}
    found = []
    for operator, capacity in capacities.items():
        schedule = CudaSchedules.table[type(operator)]
        for stage in filter(is_shared, schedule if isinstance(schedule, tuple) else [schedule]):
            builder = GpuSchedules(LIMITS, capacity).builder(operator.label, operator)
            stage(builder, operator)
            function = builder.finish().function
            pairs = zip(read_launches(function).launches, device_functions(function), strict=True)
            found += [(type(operator), *pair) for pair in pairs]
    assert {kind for kind, _, _ in found} == {*GpuSchedules.table, ExpertMatmul}
    return found


def called(function):
    names = set()
    tvm_ffi.structural_map(function, (tvm.ir.Call, lambda call: names.add(call.op.name) or call))
    return names


def foreign(names):
    return {name for name in names if re.search(r"extern|llvm|cuda|ptx", name)}


def test_only_matmuls_and_attention_are_left_to_a_back_end():
    own = CudaSchedules.table.keys() - GpuSchedules.table.keys()
    assert own == {Matmul, ExpertMatmul, PagedAttention, DenseAttention}


def test_no_kernel_calls_out_of_tir(launches):
    names = set().union(*(called(function) for _, _, function in launches))
    assert foreign(names) == set()
    assert {"tirx.tvm_storage_sync", "tirx.tvm_warp_shuffle", "tirx.exp2"} <= names

    [overridden] = CudaSchedules(ARCHITECTURES["sm_90"], CAPACITY).kernels(PackInput(64, "float"))
    assert foreign(called(overridden.function)) == {"tirx.call_extern"}


def test_every_launch_is_bound_to_its_threads(launches):
    for _, launch, function in launches:
        extents = {}
        statement = function.body
        while isinstance(statement, tirx.AttrStmt) and statement.attr_key == "thread_extent":
            extents[statement.node.thread_tag] = int(statement.value)
            statement = statement.body
        blocks = [max(axis) for axis in zip(*launch.grids.values(), strict=True)]
        wanted = {"blockIdx.x": blocks[0], "blockIdx.y": blocks[1], "blockIdx.z": blocks[2]}
        assert extents == {**wanted, "threadIdx.x": launch.threads}


def test_the_package_names_no_vendor():
    sources = {path.name: path.read_text() for path in Path(gpu.__file__).parent.glob("*.py")}
    assert "builder.py" in sources
    pattern = re.compile(r"cuda|nvidia|ptx|\bsm_|call_\w*extern", re.IGNORECASE)
    assert {name: pattern.findall(source) for name, source in sources.items() if pattern.search(source)} == {}


def metal_source(function):
    """Does what a back end for Metal would have to. TVM has no rule for `tirx.fma` there either."""

    def lower_fma(call):
        return tirx.call_pure_extern(call.ty.dtype, "fma", *call.args) if call.op.name == "tirx.fma" else call

    attributes = {
        "global_symbol": "shader",
        "calling_conv": int(tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH),
        "tirx.kernel_launch_params": ["blockIdx.x", "blockIdx.y", "blockIdx.z", "threadIdx.x"],
    }
    target = tvm.target.Target("metal")
    module = tvm.IRModule({"shader": tvm_ffi.structural_map(function, (tvm.ir.Call, lower_fma)).with_attr(attributes)})
    module = tirx.transform.LowerIntrin()(tirx.transform.BindTarget(target)(module))
    return tvm.get_global_func("target.build.metal")(module, target).inspect_source()


def test_metal_prints_all_but_atomics_and_float64(launches):
    sources = []
    obstacles = set()
    for kind, _, function in launches:
        try:
            sources.append(metal_source(function))
        except tvm.error.InternalError as error:
            obstacle = re.search(r"gorgon\.atomic|float64", str(error))
            assert obstacle, error
            obstacles.add((kind, obstacle[0]))
    assert obstacles == {
        (Accept, "gorgon.atomic"),  # its histograms and penalties
        (Propose, "gorgon.atomic"),  # the same
        (ExpertMatmul, "gorgon.atomic"),  # the counting sort of its dispatch
        (RopeTable, "float64"),
        (MRopeTable, "float64"),
        (AxialRopeTable, "float64"),
        (AccumulateSquares, "float64"),
    }
    assert all("[[thread_position_in_threadgroup]]" in source for source in sources)
    for wanted in ("threadgroup float", "threadgroup_barrier(", "simd_shuffle(", "*(device float4*)"):
        assert any(wanted in source for source in sources), wanted
