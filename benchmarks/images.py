"""The time to the first token after an image, against llama-server. Both get the same request over HTTP."""

import base64
import io
import itertools
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import httpx
import numpy as np
from PIL import Image

from benchmarks.alternating import Versus
from benchmarks.llama_cpp import Server
from benchmarks.page import Table
from benchmarks.serving import gorgon_process
from benchmarks.settings import Settings

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SIZE = (2048, 512)  # four tiles in a row, and a fifth for the whole picture
_COLUMNS = ("prompt tokens", "Gorgon", "llama.cpp", "its fastest setting", "sooner")


class _Setting(NamedTuple):
    projector: str
    flash_attention: str

    def server(self, settings: Settings) -> AbstractContextManager[Server]:
        peer = settings.peer
        projector = peer.projector(MODEL, self.projector)
        return peer.server(peer.gguf(MODEL, "q8"), "--mmproj", projector, "-fa", self.flash_attention)


def picture(seed: int) -> str:
    """Returns the data URL of a JPEG of coloured blotches."""
    blotches = np.random.default_rng(seed).integers(0, 256, (16, 64, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(blotches).resize(_SIZE).save(file, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def first_token(url: str, image: str) -> tuple[float, int]:
    """Returns the seconds until an answer of one token has come, and the length of the prompt."""
    content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": "Describe this picture."}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "cache_prompt": False}
    began = time.perf_counter()
    response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=600, trust_env=False)
    return time.perf_counter() - began, response.raise_for_status().json()["usage"]["prompt_tokens"]


def tables(settings: Settings) -> Iterator[Table]:
    def trial(setting: _Setting) -> float:
        with setting.server(settings) as server:
            return first_token(server.url, picture(0))[0]

    fastest = min(itertools.starmap(_Setting, itertools.product(("q8_0", "f16"), ("on", "off"))), key=trial)
    flags = ("--quantization", "q8", "--threads", settings.threads, "--sharing", "none")
    pairs = []
    with gorgon_process(MODEL, *flags) as (url, _), fastest.server(settings) as server:
        first_token(url, picture(0))  # converts and maps the tower
        for image in map(picture, range(1, settings.rounds(3) + 1)):
            (ours, tokens), (theirs, their_tokens) = (first_token(each, image) for each in (url, server.url))
            pairs.append((ours, theirs))
    seconds = Versus.of(pairs)
    setting = f"{fastest.projector.upper()} tower, flash attention {fastest.flash_attention}"
    lengths = f"{tokens}, and {their_tokens} in llama.cpp" if tokens != their_tokens else str(tokens)
    row = [lengths, f"{seconds.ours:.2f} s", f"{seconds.theirs:.2f} s", setting, f"{1 / seconds.ratio:.2f}x"]
    yield Table("images", _COLUMNS, [row])
