"""What the Relax passes make of a model, and that a model needs none of the optional ones."""

from collections import Counter
from dataclasses import replace

import pytest

from gorgon import Engine, GorgonError
from gorgon.compiler import passes
from gorgon.compiler.backends import find_backend, find_target
from gorgon.compiler.backends.base import VariantBuild
from gorgon.compiler.dump import IrDump
from gorgon.compiler.importer import import_model
from gorgon.compiler.operators import OperatorCall, callee_name
from gorgon.compiler.passes.placement import ARENA, ARENA_ATTRIBUTE
from gorgon.compiler.passes.rewriting import straight_line
from gorgon.compiler.request import LibraryRequest
from gorgon.formats import state
from gorgon.packaging.bundle import write_bundle
from gorgon.packaging.jit.build import ModelBuild
from tests.support import tiny
from tests.support.families.case import SIZES, Case
from tests.support.numerics import assert_close

OPTIONAL = (
    "RecognizeOperators",
    "FuseDequantizeMatmul",
    "FuseMatmulEpilogue",
    "FuseNormPacking",
    "FuseAttentionPacking",
    "FuseAddNorm",
)
BIASED = Case("llama", {**SIZES, "num_hidden_layers": 2, "attention_bias": True, "mlp_bias": True})
LAYERS = 8
NO_DUMP = IrDump(None)


def request_for(layers):
    config = {**BIASED.config, "model_type": "llama", "num_hidden_layers": layers, "head_dim": 32}
    return LibraryRequest(config, "q8", find_target("portable"))


def optimised(program, skipped=()):
    return passes.run(passes.graph_passes(skipped), program.module(), NO_DUMP)


def forward_pass(skipped=()):
    """Counts the calls of `verify`: Gorgon's operators by their labels, without sizes, and the fallback's as such."""
    module = optimised(import_model(request_for(LAYERS)).program, skipped)
    names = Counter()
    for binding in straight_line(module["verify"]):
        if call := OperatorCall.read(binding.value):
            names["_".join(word for word in call.operator.label.split("_") if not word[0].isdigit())] += 1
        elif callee_name(binding.value):
            names["fallback"] += 1
    return names


def test_fusion_leaves_no_lone_dequantize_add_or_activation():
    assert forward_pass() == {
        "embed_q8": 1,
        "rope_table": 1,
        "rms_norm_pack_quantized": 1,
        "add_rms_norm_pack_quantized": 2 * LAYERS - 1,
        "add_rms_norm": 1,
        "matmul_q8_bias": 3 * LAYERS,
        "matmul_q8_bias_swiglu": LAYERS,
        "rope_and_store": LAYERS,
        "attention_pack_quantized": LAYERS,
        "pack_quantized": LAYERS + 1,
        "concat": 1,  # of the hidden states that a drafter may tap
        "gather_outputs": 1,
        "matmul_q8": 1,
    }


@pytest.mark.parametrize(
    ("skipped", "left"),
    [
        ("RecognizeOperators", "fallback"),
        ("FuseDequantizeMatmul", "dequantize_q8"),
        ("FuseMatmulEpilogue", "swiglu"),
        ("FuseNormPacking", "rms_norm"),
        ("FuseAttentionPacking", "attention"),
        ("FuseAddNorm", "add"),
    ],
)
def test_a_skipped_pass_leaves_its_operators_apart(skipped, left):
    assert forward_pass([skipped])[left] > 0


def test_only_an_optional_pass_can_be_skipped():
    with pytest.raises(GorgonError, match=f"no optional pass 'LegalizeOps'; give one of {', '.join(OPTIONAL)}"):
        passes.graph_passes(["LegalizeOps"])


@pytest.mark.parametrize("skipped", [OPTIONAL, OPTIONAL[1:], OPTIONAL[2:]], ids=len)
def test_a_model_matches_transformers_without_the_optional_passes(saved, tmp_path, skipped):
    model, folder = saved(BIASED)
    build = ModelBuild.make(folder, "f32", speculation="off")
    write_bundle(replace(build, request=replace(build.request, skipped_passes=skipped)), tmp_path / "bundle")
    tokens = tiny.prompt(70)
    with Engine(tmp_path / "bundle") as engine:
        assert_close(engine.logits(tokens), tiny.reference_logits(model, tokens), 1e-4)


def test_arena_and_kernels_do_not_grow_with_depth(tmp_path):
    def lowered(layers):
        request = request_for(layers)
        model = import_model(request)
        capacity = state.Capacity(request.sequences, request.rows, model.context, model.vocabulary)
        names = (*state.tensors(capacity, model.program.capabilities), *model.program.tensors, ARENA)
        build = VariantBuild(request, "portable", capacity, names, tmp_path, NO_DUMP)
        backend = find_backend("cpu")
        lowering = [*passes.kernel_passes(backend.schedules(build)), backend.lowering(build)]
        module = passes.run(lowering, optimised(model.program), NO_DUMP)
        return int(module.attrs[ARENA_ATTRIBUTE]), len(module.functions)

    assert lowered(12) == lowered(36)
