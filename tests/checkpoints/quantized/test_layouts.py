"""Every layout gives the weights that its writer meant, as floats and as codes."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.quantized import tensors
from gorgon.formats.tensor_file import TensorFile
from gorgon.formats.weights import INTEGER_FORMATS
from tests.checkpoints.quantized.writers import MODULE, WEIGHT, Awq, Compressed, Fp8, Gptq, matrix, save, save_matrix
from tests.support.packed_weights import decode_weights

OUTPUTS = 96
INPUTS = 192
PACKED = "pack-quantized"
FP4 = {"num_bits": 4, "type": "float"}
FP8 = {"num_bits": 8, "type": "float"}
MXFP4 = Compressed("mxfp4-pack-quantized", **FP4, group_size=32, scale_dtype=torch.uint8, zp_dtype=torch.uint8)
NVFP4 = Compressed(
    "nvfp4-pack-quantized", **FP4, strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn
)
MXFP8 = Compressed("mxfp8-quantized", **FP8, group_size=32, scale_dtype=torch.uint8, zp_dtype=torch.uint8)

# A writer, the format that its matrices get, and what the note says about them.
REPACKED = [
    (Awq(), "q4_offset", None),
    (Awq(group_size=96), "q4_offset", None),
    (Awq("gemv", 64), "q4_offset", None),
    (Awq(group_size=16), "q6_halves", "groups of 16"),
    (Gptq(), "q4", None),
    (Gptq(group_size=128), "q4", None),  # the last group is short
    (Gptq(group_size=-1, desc_act=True), "q4", None),
    (Gptq(sym=False), "q4_offset", None),
    (Gptq(sym=False, checkpoint_format="gptq_v2"), "q4_offset", None),
    (Gptq(bits=8, group_size=64), "q8", None),
    (Gptq(bits=3, sym=False), "q4", "3 bits"),
    (Gptq(bits=2, sym=False), "q4", "2 bits"),
    (Gptq(group_size=48), "q6_halves", "groups of 48"),
    (Compressed(PACKED, num_bits=4, group_size=64), "q4", None),
    (Compressed(PACKED, num_bits=4, group_size=32, symmetric=False), "q4_offset", None),
    (Compressed(PACKED, num_bits=4, strategy="channel", symmetric=False), "q4_offset", None),
    (Compressed(PACKED, num_bits=4, strategy="tensor", symmetric=False), "q4_offset", None),
    (Compressed(PACKED, num_bits=5, group_size=32), "q5", None),
    (Compressed(PACKED, num_bits=5, group_size=32, symmetric=False), "q5_offset", None),
    (Compressed(PACKED, num_bits=6, group_size=32), "q6", None),
    (Compressed(PACKED, num_bits=6, group_size=32, symmetric=False), "q8", "zero points at 6 bits"),
    (Compressed(PACKED, num_bits=8, strategy="channel"), "q8", None),
    (Compressed("int-quantized", num_bits=8, strategy="channel"), "q8", None),
    (Compressed("int-quantized", num_bits=8, strategy="tensor"), "q8", None),
    (Compressed("naive-quantized", num_bits=4, group_size=32, symmetric=False), "q4_offset", None),
    (MXFP4, "mxfp4", None),
    (NVFP4, "q6_halves", "groups of 16"),
]
ROUNDED = [
    (Gptq(desc_act=True, sym=False), "q8", "activation ordering"),
    (Gptq(bits=8, desc_act=True), "f16", "activation ordering"),
    (Gptq(bits=8, sym=False), "f16", "zero points at 8 bits"),
    (Gptq(group_size=8), "q8", "groups of 8"),
    (Compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False), "f16", "zero points at 8 bits"),
    (Compressed("float-quantized", **FP8, strategy="channel"), "q8", "FP8"),
    (Compressed("float-quantized", **FP8, strategy="tensor"), "q8", "FP8"),
    (Compressed("float-quantized", **FP8, strategy="block", block_structure=[32, 64]), "q8", "FP8"),
    (MXFP8, "q8", "FP8"),
    (Fp8(), "q8", "FP8"),
    (Fp8((64, 128)), "q8", "FP8"),  # the last blocks are short
]


def assert_same(actual, expected, tolerance=1e-6):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0), strict=True)


def decoded(codes):
    return INTEGER_FORMATS[codes.format].dequantize(codes)


@pytest.mark.parametrize(("writer", "format", "reason"), REPACKED + ROUNDED, ids=repr)
def test_weights_and_their_format(tmp_path, writer, format, reason):
    weights = matrix(OUTPUTS, INPUTS) + 0.02
    weights[5] = weights[5].abs()  # its zero point is 0, which GPTQ's first format stores as -1
    expected = save_matrix(tmp_path, writer, weights)
    checkpoint = Checkpoint.open(tmp_path)
    assert checkpoint.config == {"model_type": "llama"}
    assert checkpoint.shapes == {WEIGHT: (OUTPUTS, INPUTS)}
    assert checkpoint.formats == {WEIGHT: format}
    note = checkpoint.conversion_note
    assert (reason in note and format in note and " MB" in note) if reason else note is None

    tolerance = 2**-7 if writer is NVFP4 else 1e-6  # its own reader works in bfloat16
    for rows in (None, slice(13, 71), slice(90, 200), slice(70, 3, -7), slice(4, 4)):
        assert_same(checkpoint.read(WEIGHT, rows), expected[rows or slice(None)], tolerance)
    codes = checkpoint.read_codes(WEIGHT, slice(0, OUTPUTS))
    if (writer, format, reason) in ROUNDED:
        assert codes is None
        return
    assert_same(decoded(checkpoint.read_codes(WEIGHT, slice(13, 71))), expected[13:71], tolerance)
    packed = decode_weights(INTEGER_FORMATS[format].repack(codes), format).astype(np.float32)
    assert_same(packed, expected, max(tolerance, 2**-10))


def test_fp8_blocks_and_stacks_match_transformers(tmp_path):
    parts, _ = Fp8()(matrix(3, OUTPUTS, INPUTS))
    name = "model.layers.0.mlp.experts.gate_up_proj"
    stored = {name: parts["weight"], f"{name}_scale_inv": parts["weight_scale_inv"]}
    checkpoint = Checkpoint.open(save(tmp_path, stored | {f"{name}_activation_scale": torch.ones(3)}, Fp8().settings))
    expected = Fp8Dequantize(None).convert(dict(stored))[name][0].numpy()
    assert checkpoint.shapes == {name: expected.shape}
    assert_same(checkpoint.read(name, slice(1, 3)), expected[1:])


@pytest.mark.parametrize(("method", "shape"), [("fbgemm_fp8", (OUTPUTS, 1)), ("fp8", ()), ("fp8", (1,))])
def test_fp8_with_a_scale_for_each_row_or_for_all(tmp_path, method, shape):
    codes = (matrix(OUTPUTS, INPUTS) * 1000).to(torch.float8_e4m3fn)
    scales = (torch.rand(shape) + 0.1).bfloat16()
    stored = {WEIGHT: codes, f"{WEIGHT}_scale": scales, f"{MODULE}.input_scale": torch.ones(())}
    checkpoint = Checkpoint.open(save(tmp_path, stored, {"quant_method": method}))
    assert list(checkpoint.shapes) == [WEIGHT]
    assert_same(checkpoint.read(WEIGHT), (codes.float() * scales.float()).numpy())


def test_mxfp4_experts_match_transformers(tmp_path):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3, 40, 5, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(116, 126, (3, 40, 5), dtype=torch.uint8, generator=generator)
    name = "model.layers.0.mlp.experts.down_proj"
    save(tmp_path, {f"{name}_blocks": blocks, f"{name}_scales": scales}, {"quant_method": "mxfp4"})
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2).numpy()
    checkpoint = Checkpoint.open(tmp_path)
    assert checkpoint.formats == {name: "mxfp4"}
    np.testing.assert_array_equal(checkpoint.read(name), expected, strict=True)
    np.testing.assert_array_equal(decoded(checkpoint.read_codes(name, slice(1, 3))), expected[1:])


def test_a_stack_of_packed_integers(tmp_path):
    writer = Compressed(PACKED, num_bits=4, group_size=32, symmetric=False)
    experts = [writer(matrix(20, 64, seed=seed)) for seed in range(3)]
    stored = {f"{MODULE}.{part}": torch.stack([parts[part] for parts, _ in experts]) for part in experts[0][0]}
    checkpoint = Checkpoint.open(
        save(tmp_path, stored | {f"{WEIGHT}_shape": torch.tensor([3, 20, 64])}, writer.settings)
    )
    expected = np.stack([weights for _, weights in experts])
    assert_same(decoded(checkpoint.read_codes(WEIGHT, slice(0, 3))), expected)


def test_compressed_tensors_with_an_activation_order(tmp_path):
    writer = Compressed(PACKED, num_bits=4, group_size=32)
    parts, in_order = writer(matrix(OUTPUTS, INPUTS))
    groups = torch.arange(INPUTS) // 32
    shuffled = groups[torch.randperm(INPUTS)]
    scales = parts["weight_scale"]
    for order, format in ((shuffled, "q8"), (torch.full((INPUTS,), -1), "q4")):
        stored = {f"{MODULE}.{part}": tensor for part, tensor in (parts | {"weight_g_idx": order.int()}).items()}
        checkpoint = Checkpoint.open(save(tmp_path / format, stored, writer.settings))
        expected = in_order / scales[:, groups] * scales[:, shuffled] if format == "q8" else in_order
        assert checkpoint.formats == {WEIGHT: format}
        assert_same(checkpoint.read(WEIGHT), expected.numpy())


def test_awq_folds_a_scaled_activation_into_the_next_matrix(tmp_path):
    parts, weights = Awq()(matrix(OUTPUTS, INPUTS))
    divisors = (torch.rand(INPUTS) + 0.5).half()
    stored = {f"mlp.c_proj.{part}": tensor for part, tensor in parts.items()} | {"mlp.act.scales": divisors}
    checkpoint = Checkpoint.open(save(tmp_path, stored, Awq().settings))
    assert checkpoint.formats == {"mlp.c_proj.weight": "q8"}
    assert_same(checkpoint.read("mlp.c_proj.weight"), (weights / divisors).numpy())


@pytest.mark.parametrize(
    ("writer", "file", "settings"),
    [
        (Gptq(sym=False), "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False, "sym": False}),
        (Awq(), "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_settings_beside_an_old_config(tmp_path, writer, file, settings):
    parts, expected = writer(matrix(OUTPUTS, INPUTS))
    parts.pop("g_idx", None)
    save(tmp_path, {f"{MODULE}.{part}": tensor for part, tensor in parts.items()}, None)
    (tmp_path / "model.safetensors").rename(tmp_path / "model-4bit-32g.safetensors")
    (tmp_path / file).write_text(json.dumps(settings))
    assert_same(Checkpoint.open(tmp_path).read(WEIGHT), expected.numpy())


@pytest.mark.parametrize("writer", [Awq(), Gptq(bits=3, sym=False)], ids=repr)
def test_threads_read_across_bands_that_come_and_go(tmp_path, monkeypatch, writer):
    for name, size in (("_BAND_BYTES", 1700), ("_PIECE_BYTES", 500), ("_HELD_BYTES", 4000)):
        monkeypatch.setattr(tensors, name, size)
    expected = save_matrix(tmp_path, writer, matrix(OUTPUTS, INPUTS))
    checkpoint = Checkpoint.open(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(lambda start: checkpoint.read(WEIGHT, slice(start, start + 11)), range(0, OUTPUTS, 11))
        assert_same(np.concatenate(list(runs)), expected)


def test_reading_by_output_takes_few_passes_and_little_memory(tmp_path, monkeypatch):
    size = 2048
    packed_bytes = size * size // 2
    for name, share in (("_BAND_BYTES", 8), ("_PIECE_BYTES", 64), ("_HELD_BYTES", 4)):
        monkeypatch.setattr(tensors, name, packed_bytes // share)
    stored = {
        f"{MODULE}.qweight": torch.zeros(size, size // 8, dtype=torch.int32),
        f"{MODULE}.qzeros": torch.zeros(1, size // 8, dtype=torch.int32),
        f"{MODULE}.scales": torch.ones(1, size).half(),
    }
    checkpoint = Checkpoint.open(save(tmp_path, stored, Awq(group_size=-1).settings))
    assert checkpoint.formats == {WEIGHT: "q4_offset"}
    received = []
    read_flat = TensorFile.read_flat

    def counted(*arguments):
        values = read_flat(*arguments)
        received.append(values.nbytes)
        return values

    monkeypatch.setattr(TensorFile, "read_flat", counted)
    tracemalloc.start()
    for start in range(0, size, 16):
        checkpoint.read_codes(WEIGHT, slice(start, start + 16))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < packed_bytes
    assert sum(received) < 9 * packed_bytes
