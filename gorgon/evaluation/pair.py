"""Two engines of one model on one device: without speculation, and as asked."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from gorgon.devices import chosen_device
from gorgon.engine import Engine
from gorgon.errors import GorgonError
from gorgon.packaging.bundle import is_bundle
from gorgon.runtime.backends.cuda.driver import find_gpu

_PLAIN = {"speculation": "off", "draft": None, "draft_rows": None, "trace": None}
_GPU_SHARE = 0.45  # of the free memory, which one engine would otherwise take whole


@contextmanager
def engine_pair(model: str, options: Mapping[str, Any]) -> Iterator[tuple[Engine, Engine]]:
    def open_engine(**changes: Any) -> Engine:
        return stack.enter_context(Engine(model, **{**options, **changes}))

    with ExitStack() as stack:
        engine, common = open_engine(), dict[str, Any](device="cpu")
        if engine.device == "cuda":
            stack.close()
            share = options.get("max_memory") or int(find_gpu().free_memory() * _GPU_SHARE)
            try:
                engine = open_engine(device="cuda", max_memory=share)
                common = {"device": "cuda", "max_memory": share}
            except GorgonError as error:
                if is_bundle(model) or chosen_device(options.get("device", "auto")) == "cuda":
                    raise GorgonError(f"two engines must share the GPU, and {error}") from error
                print("note: leaving the GPU unused: it has no room for two engines", file=sys.stderr)
                engine = open_engine(device="cpu")
        yield open_engine(**common, **_PLAIN), engine
