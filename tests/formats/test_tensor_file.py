"""Text, JSON and safetensors files, against the safetensors library."""

import errno
import json

import ml_dtypes
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

from gorgon.errors import GorgonError
from gorgon.formats.tensor_file import TensorFile, write_tensor_file
from gorgon.support.files import read_json, read_text

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
VALUES = np.arange(70).reshape(7, 5, 2)
TENSORS = {
    **{name: VALUES.astype(name) for name in ("float16", "float32", "float64", "int8", "uint32", "int64", "bool")},
    "bfloat16": VALUES.astype(ml_dtypes.bfloat16),
    "scalar": np.array(3.5, np.float32),
    "empty": np.zeros((0, 4), np.float32),
}


def refusal(action):
    with pytest.raises(GorgonError) as caught:
        action()
    assert "\n" not in str(caught.value)
    return str(caught.value)


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.fixture
def saved(tmp_path):
    save_file(TENSORS, tmp_path / "t.safetensors", metadata={"key": "value"})
    return tmp_path / "t.safetensors"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_read_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "a.json"
    path.write_bytes('{\r\n"é": 1\r\n}'.encode(encoding))
    assert read_text(path) == '{\n"é": 1\n}'
    assert read_json(path) == {"é": 1}


@pytest.mark.parametrize(
    ("data", "words"),
    [(b'{\n"a": 1,\nb}', "line 3"), (b'{\n"\xff"}', "line 2"), (b"[]", "object"), (b"", "line 1"), (POINTER, "LFS")],
)
def test_bad_json_names_file_and_line(tmp_path, data, words):
    (tmp_path / "a.json").write_bytes(data)
    message = refusal(lambda: read_json(tmp_path / "a.json"))
    assert "a.json" in message and words in message


def test_missing_files(tmp_path):
    assert "absent is missing" in refusal(lambda: read_json(tmp_path / "absent"))
    assert "absent is missing" in refusal(lambda: TensorFile(tmp_path / "absent"))
    assert "cannot read" in refusal(lambda: TensorFile(tmp_path))


def test_reads_what_safetensors_wrote(saved):
    file, raw = TensorFile(saved), saved.read_bytes()
    assert file.metadata == {"key": "value"}
    assert file.entries.keys() == TENSORS.keys()
    for name, expected in TENSORS.items():
        np.testing.assert_array_equal(file.read(name), expected, strict=True)
        entry = file.entries[name]
        assert raw[entry.offset : entry.offset + entry.nbytes] == expected.tobytes()
    assert "'other'" in refusal(lambda: file.read("other"))


@pytest.mark.parametrize("rows", [np.s_[2:5], np.s_[5:99], np.s_[-2:], np.s_[4:2], np.s_[1::3], np.s_[5:0:-2]])
def test_reads_rows(saved, rows):
    np.testing.assert_array_equal(TensorFile(saved).read("bfloat16", rows), TENSORS["bfloat16"][rows], strict=True)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda raw: raw[:-1], "cut short"),
        (lambda raw: raw[:40], "cut short"),
        (lambda raw: b"", "cut short"),
        (lambda raw: raw + b"x", "follow its last tensor"),
        (lambda raw: POINTER, "git lfs pull"),
        (lambda raw: b"<html>Not found</html>", "not a valid"),
        (lambda raw: bytes(len(raw)), "not a valid"),
        (lambda raw: with_header([]), "not a valid"),
        (lambda raw: with_header({"a": 1}), "'a'"),
        (lambda raw: with_header({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}, b"1234"), "'a'"),
        (lambda raw: with_header({"a": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}, b"1"), "F4"),
        (lambda raw: with_header({n: {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]} for n in "ab"}), "overlap"),
    ],
)
def test_damage_names_the_file(saved, damage, words):
    saved.write_bytes(damage(saved.read_bytes()))
    message = refusal(lambda: TensorFile(saved))
    assert saved.name in message and words in message


def test_file_cut_after_opening(saved):
    file = TensorFile(saved)
    saved.write_bytes(b"")
    assert "cut short" in refusal(lambda: file.read("int8"))


def test_safetensors_reads_what_was_streamed(tmp_path):
    path = tmp_path / "out.safetensors"
    tensors = {**TENSORS, "transposed": VALUES.T}
    chunks = (part for tensor in tensors.values() for part in (np.array_split(tensor, 3) if tensor.ndim else [tensor]))
    write_tensor_file(path, [(name, t.dtype, t.shape) for name, t in tensors.items()], chunks, {"é": "1"})
    loaded = load_file(path)
    for name, expected in tensors.items():
        np.testing.assert_array_equal(loaded[name], expected, strict=True)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata() == {"é": "1"}
    assert min(entry.offset for entry in TensorFile(path).entries.values()) == 4096


@pytest.mark.parametrize("cuts", [(), (1, 1, 2**19 - 1024, 2**19, 2**20 + 7)])
def test_chunks_of_any_size_cross_the_ends_of_huge_pages(tmp_path, cuts):
    values = np.arange(3 * 2**19 - 1024, dtype=np.int32)  # with the header, exactly three pages
    write_tensor_file(tmp_path / "t", [("t", "int32", values.shape)], np.split(values, cuts), {})
    np.testing.assert_array_equal(load_file(tmp_path / "t")["t"], values)


def test_failed_write_keeps_the_old_file(saved):
    def disk_fills():
        yield np.zeros(2, np.float32)
        raise OSError(errno.ENOSPC, "No space left on device")

    before, specs = saved.read_bytes(), [("a", np.float32, (4,))]
    for count in (3, 5):
        with pytest.raises(ValueError, match="16 bytes"):
            write_tensor_file(saved, specs, [np.zeros(count, np.float32)], {})
    assert "No space" in refusal(lambda: write_tensor_file(saved, specs, disk_fills(), {}))
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
