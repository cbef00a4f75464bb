"""`gorgon compile --dump-ir`."""

import json
import re

import pytest

from gorgon import GorgonError
from gorgon.cli.compile import compile_bundle
from tests.support.families.case import all_cases

# It has attention, a mixture of experts and recurrent layers.
[HYBRID] = [case for case in all_cases() if case.name == "granitemoehybrid"]
GRAPH_STEPS = ["Import", "RecognizeOperators", "FuseDequantizeMatmul", "FuseMatmulEpilogue"]
GRAPH_STEPS += ["FuseNormPacking", "FuseAttentionPacking", "FuseAddNorm", "LegalizeOps"]
KERNEL_STEPS = ["SelectKernels", "ToNonDataflow", "RemovePurityChecking", "CallTIRRewrite", "StaticPlanBlockMemory"]


@pytest.fixture(scope="module")
def dumps(saved, emulator, tmp_path_factory):
    """The dumps for a CPU and for a GPU, by the name of the variant."""
    _, model = saved(HYBRID)
    folders = {variant: tmp_path_factory.mktemp(variant) for variant in ("portable", "sm_90")}
    with pytest.MonkeyPatch.context() as patch:
        emulator.plug_in(patch)
        for variant, folder in folders.items():
            compile_bundle(str(model), folder / "bundle", variant, True, "f16", "off", dump_ir=folder / "ir")
    return {variant: folder / "ir" for variant, folder in folders.items()}


def modules(folder):
    return [path.stem for path in sorted(folder.glob("*.py"))]


@pytest.mark.parametrize(
    ("variant", "own_steps"),
    [("portable", [*KERNEL_STEPS, "LowerToDriver"]), ("sm_90", ["BatchCommits", *KERNEL_STEPS, "LowerToLaunches"])],
)
def test_there_is_a_module_after_each_pass(dumps, variant, own_steps):
    steps = [*GRAPH_STEPS, *own_steps]
    found = modules(dumps[variant]) + modules(dumps[variant] / variant)
    assert found == [f"{number:02}-{step}" for number, step in enumerate(steps)]


def test_the_modules_before_kernels_are_the_same_for_a_cpu_and_a_gpu(dumps):
    for name in modules(dumps["portable"]):
        assert (dumps["portable"] / f"{name}.py").read_text() == (dumps["sm_90"] / f"{name}.py").read_text()


def test_the_first_module_has_operators_and_no_kernels(dumps):
    imported = (dumps["portable"] / "00-Import.py").read_text()
    for name in ("paged_attention", "topk_gating", "state_update", "expert_matmul"):
        assert f"gorgon.{name}" in imported
    assert "prim_func" not in imported
    assert "call_tir" not in imported


@pytest.mark.parametrize("variant", ["portable", "sm_90"])
def test_kernels_have_named_values_and_true_shapes(dumps, variant):
    [path] = (dumps[variant] / variant).glob("*-SelectKernels.py")
    kernels = path.read_text()
    names = re.findall(r"^ +(\w+?)(?:_\d+)* = T\.alloc_\w+\(", kernels, re.MULTILINE)
    assert len(names) > 100
    assert names.count("v") < len(names) / 2
    assert "row" in names
    assert not re.search(r"\d{13}", " ".join(re.findall(r"decl_buffer\(\([^)]*", kernels)))


def test_a_gpu_commits_all_recurrent_layers_of_one_rule_at_once(dumps):
    entries = json.loads((dumps["sm_90"] / "sm_90" / "plan.json").read_text())["entries"]
    labels = {name: [call["label"] for call in entries[name]["calls"]] for name in ("verify", "commit")}
    for rule in ("selective_update", "causal_convolution"):
        assert sum(label.startswith(rule) for label in labels["verify"]) > 1
        assert sum(label.startswith(f"commit_{rule}") for label in labels["commit"]) == 1


def test_a_gpu_kernel_shows_its_threads_and_names_what_they_share(dumps):
    [path] = (dumps["sm_90"] / "sm_90").glob("*-SelectKernels.py")
    kernels = path.read_text()
    assert 'T.launch_thread("threadIdx.x", 128)' in kernels
    shared = set(re.findall(r'^ +(\w+?)(?:_\d+)* = T\.decl_buffer\(.*"shared.dyn"', kernels, re.MULTILINE))
    assert {"stages", "bins", "counters", "slice_sums"} <= shared
    registers = set(re.findall(r"^ +(\w+?)(?:_\d+)* = T\.alloc_local\(", kernels, re.MULTILINE))
    # The last three are the results of PTX instructions and of a shuffle.
    assert {"lane", "warp", "kv_head", "first_step", "fragments", "correction", "heights"} <= registers


def test_the_generated_source_is_there(dumps):
    assert "@gorgon_portable_verify(" in (dumps["portable"] / "portable" / "model.ll").read_text()
    sources = [path.read_text() for path in (dumps["sm_90"] / "sm_90").glob("*.cu")]
    assert re.search(r"__global__ void .*attention", "".join(sources))


def test_a_dump_inside_the_bundle_is_refused(tmp_path):
    with pytest.raises(GorgonError, match="choose a folder outside it"):
        compile_bundle("any", tmp_path, dump_ir=tmp_path / "ir")
