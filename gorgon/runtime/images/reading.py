"""Reads an image as a message gives it, and checks its size before any pixel is decoded."""

import base64
import contextlib
import hashlib
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gorgon.errors import GorgonError
from gorgon.support.files import one_line

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 64_000_000  # a phone's full 50 megapixels fit
# Pillow reads many more, and some of those by starting another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF")

_URL_HEADER = 256  # characters before a data URL's comma, at most
_ORIENTATION = 0x0112  # EXIF's tag
_SIDEWAYS = (5, 6, 7, 8)  # its values that swap width and height
_PNG_METADATA = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")  # the chunks that may hold that tag


@dataclass(frozen=True)
class SourceImage:
    digest: bytes
    size: tuple[int, int]  # width and height, when it is upright
    decode: Callable[[], "Image"]  # gives it upright, in its own mode


def check_pillow() -> None:
    if find_spec("PIL") is None:
        raise GorgonError("images need Pillow, which is Gorgon's extra `vision`; run `pip install pillow`")


def read_image(source: Any, name: str) -> SourceImage:
    """Takes a data URL, or what only Python can give: a file's bytes, a `Path` or Pillow's image.

    A string is never a path or an address, so nothing that a client sends makes the server read or fetch anything.
    """
    from PIL import Image, ImageOps

    if isinstance(source, Image.Image):
        _check_pixels(source, name)
        with _decoding(name):
            upright = ImageOps.exif_transpose(source)  # a copy, which the caller cannot change
        digest = hashlib.sha256(repr((upright.mode, upright.size, upright.info.get("transparency"))).encode())
        digest.update(bytes(upright.getpalette(None) or ()))
        digest.update(upright.tobytes())
        return SourceImage(digest.digest(), upright.size, lambda: upright)

    content = _file_content(source, name)

    def decode() -> "Image.Image":
        with _decoding(name):
            image = Image.open(io.BytesIO(content), formats=FORMATS)
            ImageOps.exif_transpose(image, in_place=True)
            return image

    with _decoding(name), Image.open(io.BytesIO(content), formats=FORMATS) as header:
        _check_pixels(header, name)
        width, height = header.size
        # Pillow decodes a whole PNG to look for a tag after its pixels.
        has_tags = header.format != "PNG" or any(chunk in content for chunk in _PNG_METADATA)
        is_sideways = has_tags and header.getexif().get(_ORIENTATION) in _SIDEWAYS
    return SourceImage(hashlib.sha256(content).digest(), (height, width) if is_sideways else (width, height), decode)


def data_url(path: Path) -> str:
    """Returns an image file as a message holds it. A damaged one is refused here, before it has joined a chat."""
    check_pillow()
    from PIL import Image

    content = _file_content(path, str(path))
    with _decoding(str(path)), Image.open(io.BytesIO(content), formats=FORMATS) as image:
        _check_pixels(image, str(path))
        image.load()
        return f"data:{image.get_format_mimetype()};base64,{base64.b64encode(content).decode()}"


def _file_content(source: Any, name: str) -> bytes:
    if isinstance(source, str):
        content = _url_content(source, name)
    elif isinstance(source, bytes | bytearray):
        content = bytes(source)
    elif isinstance(source, os.PathLike):
        try:
            with Path(source).open("rb") as file:
                content = file.read(MAX_IMAGE_BYTES + 1)
        except OSError as error:
            raise GorgonError(f"cannot read {source} ({error.strerror}); give an image file") from error
    else:
        raise GorgonError(f"{name} has no image; give a data: URL")
    if len(content) > MAX_IMAGE_BYTES:
        raise GorgonError(f"{name} has over {MAX_IMAGE_BYTES >> 20} MiB; scale it down, or save it as a JPEG")
    return content


def _url_content(url: str, name: str) -> bytes:
    header = url[:_URL_HEADER].partition(",")[0].lower()
    if not header.startswith("data:"):
        raise GorgonError(
            f"{name} is no data: URL, and Gorgon neither fetches an address nor opens a path that is given as text; "
            "send it as data:image/jpeg;base64,..."
        )
    try:
        if header.endswith(";base64"):
            return base64.b64decode(url[len(header) + 1 :])
    except ValueError:
        pass
    raise GorgonError(f"{name} is not valid base64; send it as data:image/jpeg;base64,...")


def _check_pixels(image: "Image", name: str) -> None:
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise _too_many_pixels(name)
    if not image.width * image.height:
        raise GorgonError(f"{name} has no pixels; give another")


def _too_many_pixels(name: str) -> GorgonError:
    return GorgonError(f"{name} has over {MAX_IMAGE_PIXELS:,} pixels; scale it down")


@contextlib.contextmanager
def _decoding(name: str) -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except GorgonError:
        raise
    except Image.UnidentifiedImageError:
        raise GorgonError(f"{name} is damaged, or in none of the formats {', '.join(FORMATS)}; convert it") from None
    except Image.DecompressionBombError:
        raise _too_many_pixels(name) from None
    except Exception as error:  # Pillow's decoders raise many types
        raise GorgonError(f"{name} is damaged ({one_line(error)}); save it again") from error
