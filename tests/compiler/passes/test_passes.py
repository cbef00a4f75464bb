"""What the Relax pipeline makes of a model."""

from collections import Counter

import tvm

from gorgon.compiler import passes
from gorgon.compiler.backends.cpu.driver import ARENA, ARENA_ATTRIBUTE
from gorgon.compiler.build import import_model
from gorgon.compiler.request import LibraryRequest
from tests.support import tiny


def imported(layers):
    config = {**tiny.CONFIG, "model_type": "llama", "num_hidden_layers": layers}
    program, _, _ = import_model(LibraryRequest(config, "q8", ("portable",)), "portable")
    return program, {name: index for index, name in enumerate([*program.tensors, ARENA])}


def test_fusion_leaves_no_lone_dequantize_add_or_activation():
    program, table = imported(8)
    fusions = [step for step in passes.pipeline(program.isa, table) if step.info.name.startswith("Fuse")]
    [block] = tvm.transform.Sequential(fusions)(program.builder.get())["verify"].body.blocks
    calls = [binding.value for binding in block.bindings if isinstance(binding.value, tvm.ir.Call)]
    names = Counter(
        call.args[0].global_symbol if "packed" in call.op.name else call.op.name
        for call in calls
        if "call_tir" not in call.op.name
    )
    assert names == {"gorgon.matmul": 33, "gorgon.add_rms_norm": 16, "gorgon.rms_norm": 1, "gorgon.pack": 17}


def test_arena_and_kernels_do_not_grow_with_depth():
    def lowered(layers):
        program, table = imported(layers)
        module = passes.lower(program.builder.get(), program.isa, table)
        assert all(isinstance(function, tvm.tirx.PrimFunc) for function in module.functions.values())
        return int(module.attrs[ARENA_ATTRIBUTE]), len(module.functions)

    assert lowered(12) == lowered(36)
