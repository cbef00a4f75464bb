"""Opens two engines of one model on one device: one without speculation, and one as asked."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from gorgon.engine import Engine
from gorgon.errors import GorgonError
from gorgon.formats.backends import CPU
from gorgon.formats.bundle import is_bundle
from gorgon.runtime.backends import find_device
from gorgon.runtime.config import chosen_device

_logger = logging.getLogger(__name__)
_PLAIN = {"speculation": "off", "draft": None, "draft_rows": None, "trace": None, "learned_file": None}
_MEMORY_SHARE = 0.45  # of the free memory, for each engine on a device where the first would leave too little


@contextmanager
def engine_pair(model: str, options: Mapping[str, Any]) -> Iterator[tuple[Engine, Engine]]:
    """Yields the plain engine, then the one with the given options."""

    def open_engine(**changes: Any) -> Engine:
        return stack.enter_context(Engine(model, **{**options, **changes}))

    with ExitStack() as stack:
        engine = open_engine()
        engine.check_task("generate")
        device_class = find_device(engine.device)
        common: dict[str, Any] = {"device": engine.device}
        if device_class.reserves_memory:
            stack.close()
            share = int(device_class.probe().free_memory() * _MEMORY_SHARE)
            common["max_memory"] = options.get("max_memory") or share
            try:
                engine = open_engine(**common)
            except GorgonError as error:
                if is_bundle(model) or chosen_device(options.get("device", "auto")) != "auto":
                    raise GorgonError(f"two engines must share the {device_class.kind}, and {error}") from error
                _logger.warning("leaving the %s unused: it has no room for two engines", device_class.kind)
                common = {"device": CPU}
                engine = open_engine(**common)
        yield open_engine(**common, **_PLAIN), engine
