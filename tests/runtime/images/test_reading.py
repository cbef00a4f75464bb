"""Images as people have them, and as they should not send them."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile
from transformers.image_utils import load_image

from gorgon import GorgonError
from gorgon.runtime.images.reading import FORMATS, MAX_IMAGE_BYTES, data_url, read_image
from tests.support.seeing import as_url, encoded
from tests.support.vision import picture

PICTURE = picture(31, 18)
PNG = encoded(PICTURE)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_an_image_as_in_transformers(format, orientation):
    content = encoded(PICTURE, format, exif=turned(orientation))
    expected = load_image(as_url(content))
    assert expected.size == ((18, 31) if orientation > 4 else (31, 18))
    for source in (as_url(content), Image.open(io.BytesIO(content))):
        image = read_image(source, "it")
        assert image.size == expected.size
        np.testing.assert_array_equal(image.decode(), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_every_way_to_give_a_file_is_the_same_image(format, tmp_path):
    content = encoded(PICTURE, format)
    path = tmp_path / "wrongly named.txt"
    path.write_bytes(content)
    wrapped = "DATA:image/jpeg;charset=utf-8;BASE64," + base64.encodebytes(content).decode()
    images = [read_image(source, "it") for source in (content, path, data_url(path), as_url(content), wrapped)]
    assert len({image.digest for image in images}) == 1
    np.testing.assert_array_equal(images[-1].decode(), Image.open(path))
    assert data_url(path).startswith(f"data:image/{format.lower()};")


def test_a_file_without_pillow_is_refused_with_the_cure(monkeypatch, tmp_path):
    monkeypatch.setattr("gorgon.runtime.images.reading.find_spec", lambda name: None)
    with pytest.raises(GorgonError, match="pip install pillow"):
        data_url(tmp_path / "a.png")


def test_pillow_images_that_look_different_have_different_digests():
    indexed = PICTURE.quantize(16)
    recoloured = indexed.copy()
    recoloured.putpalette(indexed.getpalette()[::-1])
    see_through = indexed.copy()
    see_through.info["transparency"] = 3
    reshaped = Image.frombytes("RGB", (18, 31), PICTURE.tobytes())
    images = [PICTURE, reshaped, indexed, recoloured, see_through]
    assert len({read_image(image, "it").digest for image in [*images, PICTURE.copy()]}) == len(images)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "https://example.invalid/cat.png", "neither fetches"),
        (lambda: __file__, "nor opens a path"),
        (lambda: f"file://{__file__}", "nor opens a path"),
        (lambda: "data:image/png,plain", "base64"),
        (lambda: "data:image/png;base64,A", "base64"),
        (lambda: "data:image/png;base64,é", "base64"),
        (lambda: None, "has no image"),
        (lambda: b"", "none of the formats"),
        (lambda: encoded(PICTURE, "EPS"), "none of the formats"),
        (lambda: as_url(PNG + bytes(MAX_IMAGE_BYTES)), "over 20 MiB"),
        (lambda: png_claiming(8001, 8000), "over 64,000,000 pixels"),
        (lambda: png_claiming(10_000, 10_000), "over 64,000,000 pixels"),
        (lambda: png_claiming(2**31 - 1, 2**31 - 1), "over 64,000,000 pixels"),
        (lambda: Image.new("RGB", (0, 3)), "no pixels"),
    ],
)
def test_refusals_come_before_any_decoding(make, cause, monkeypatch):
    source = make()
    decoded = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", decoded.append)
    with pytest.raises(GorgonError, match=cause):
        read_image(source, "it")
    assert not decoded


@pytest.mark.parametrize("format", FORMATS)
def test_a_sound_file_is_not_decoded_for_its_size(format, monkeypatch):
    content = encoded(PICTURE, format)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert read_image(content, "it").size == PICTURE.size


def test_a_png_s_orientation_may_follow_its_pixels():
    chunk = b"eXIf" + turned(6).tobytes().removeprefix(b"Exif\0\0")
    tag = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    image = read_image(PNG[:-12] + tag + PNG[-12:], "it")
    assert image.size == image.decode().size == (18, 31)


def test_a_file_that_is_cut_short_never_joins_a_chat(tmp_path):
    (tmp_path / "cut.jpg").write_bytes(encoded(picture(90, 90), "JPEG")[:-900])
    with pytest.raises(GorgonError, match=r"cut\.jpg is damaged"):
        data_url(tmp_path / "cut.jpg")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_is_an_error_or_has_the_size_that_it_claimed(format):
    content = encoded(PICTURE, format, exif=turned(6))
    with pytest.raises(GorgonError, match="damaged"):
        read_image(content[: len(content) // 2], "it").decode()
    generator = np.random.default_rng(0)
    for _ in range(60):
        changed = bytearray(content)
        changed[generator.integers(200)] = generator.integers(256)
        try:
            image = read_image(changed, "it")
            assert image.decode().size == image.size
        except GorgonError as error:
            assert str(error).startswith("it ")
