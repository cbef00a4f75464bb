"""Damaged GGUFs give one line that names the file, in bounded memory."""

import tracemalloc

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFReader

from gorgon import GorgonError
from gorgon.checkpoints.gguf.checkpoint import GgufCheckpoint
from gorgon.checkpoints.gguf.header import read_header
from tests.support.gguf_models import llama, write
from tests.support.gguf_mutations import ODD_VALUES, check_config, is_refused

MOST_MEMORY = 64 << 20
ODD_NUMBERS = (0, 1, 5, 9, 255, 2**20, 2**27 - 9000, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1)


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    monkeypatch.setenv("GORGON_JIT_POLICY", "OFF")


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.gguf", *llama(Kind.Q4_0, experts=True))


def number_fields(path):
    """Returns the offset and the width of each count, length, type and offset, as the gguf package finds them."""
    reader = GGUFReader(path)
    fields = []
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]:
        offset = field.offset
        for part in field.parts[:8]:  # a few of an array's items are enough
            if part.itemsize >= 4:
                fields += [(offset + index * part.itemsize, part.itemsize) for index in range(part.size)]
            offset += part.nbytes
    return fields, reader.data_offset


def test_the_header_is_what_the_gguf_package_reads(path):
    header = read_header(path)
    reader = GGUFReader(path)
    expected = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert {key: np.asarray(value).tolist() for key, value in header.metadata.items()} == expected
    assert [(name, info.kind, info.shape, info.offset, info.nbytes) for name, info in header.tensors.items()] == [
        (each.name, each.tensor_type, tuple(each.shape[::-1]), each.data_offset, each.n_bytes)
        for each in reader.tensors
    ]


def test_a_file_cut_anywhere_is_called_cut_short(path):
    data = path.read_bytes()
    end = max(info.offset + info.nbytes for info in read_header(path).tensors.values())
    for length in [*range(30), *np.random.default_rng(0).integers(30, end, 150), end - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(GorgonError, match=r"model\.gguf is cut short"):
            GgufCheckpoint("model", path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>Access denied</html>", "starts with b'<!DO'"),
        (b"tjgg" + bytes(40), "GGML format"),
        (b"GGUF\1\0\0\0" + bytes(40), "version 1"),
        (b"GGUF\4\0\0\0" + bytes(40), "version 4"),
    ],
)
def test_another_kind_of_file_is_named(path, content, words):
    path.write_bytes(content)
    with pytest.raises(GorgonError, match=f"model.gguf .*{words}"):
        GgufCheckpoint("model", path)


def test_odd_numbers_in_any_field(path):
    data = path.read_bytes()
    fields, _ = number_fields(path)
    rng = np.random.default_rng(1)
    refused = 0
    for offset, width in fields:
        for index in rng.choice(len(ODD_NUMBERS), 3, replace=False):
            number = (ODD_NUMBERS[index] % 256**width).to_bytes(width, "little")
            path.write_bytes(data[:offset] + number + data[offset + width :])
            refused += is_refused(path)
    assert refused > 2.5 * len(fields)


def test_flipped_bits_in_the_header(path):
    data = path.read_bytes()
    _, header_bytes = number_fields(path)
    rng = np.random.default_rng(2)
    refused = 0
    for _ in range(400):
        mutant = bytearray(data)
        for offset in rng.integers(0, header_bytes, rng.integers(1, 4)):
            mutant[offset] ^= 1 << rng.integers(8)
        path.write_bytes(mutant)
        refused += is_refused(path)
    assert refused > 300


def test_odd_values_of_any_key(path):
    metadata, tensors = llama(experts=True)
    optional = [
        *("general.type", "general.name", "general.file_type", "general.base_model.0.repo_url"),
        *("split.no", "split.count", "split.tensors.count", "llama.attention.key_length"),
        *("llama.attention.sliding_window", "llama.rope.dimension_count", "llama.rope.scaling.type"),
        *("llama.rope.scaling.factor", "llama.rope.scaling.attn_factor", "llama.rope.scaling.original_context_length"),
    ]
    for key in [*metadata, *optional]:
        for value in ODD_VALUES:
            if not is_refused(write(path, metadata | {key: value}, tensors)):
                check_config(path)


@pytest.mark.parametrize("alignment", [0, -32, 48, "32", 32.0, [32]])
def test_an_impossible_alignment_is_named(path, alignment):
    metadata, tensors = llama()
    with pytest.raises(GorgonError, match=r"model\.gguf .*alignment"):
        GgufCheckpoint("model", write(path, metadata | {"general.alignment": alignment}, tensors))


@pytest.mark.parametrize("key", ["tokenizer.ggml.tokens", "tokenizer.ggml.token_type"])
@pytest.mark.parametrize("count", [2**26, 2**32, 2**62])
def test_a_huge_count_in_a_huge_file_takes_little_memory(path, key, count):
    """A download that set its space aside leaves zeros, which read as any number of empty strings."""
    data = path.read_bytes()
    at = data.index(key.encode()) + len(key) + 8
    with path.open("wb") as file:
        file.write(data[:at] + count.to_bytes(8, "little"))
        file.truncate(1 << 30)
    tracemalloc.start()
    try:
        assert is_refused(path)
        assert tracemalloc.get_traced_memory()[1] < MOST_MEMORY
    finally:
        tracemalloc.stop()
