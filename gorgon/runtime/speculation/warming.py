"""Warms the learned drafter on text that the model writes itself, so that it is of use from the first request."""

import itertools
import queue
import threading
import time
from pathlib import Path

from gorgon.formats.bundle import ModelFiles
from gorgon.runtime.backends.base import Device
from gorgon.runtime.jobs import Generation
from gorgon.runtime.loop import Loop
from gorgon.runtime.options import Options
from gorgon.runtime.results import Delta
from gorgon.runtime.scheduling.memory import plan_memory
from gorgon.runtime.scheduling.scheduler import Scheduler
from gorgon.runtime.speculation.learning import Learning
from gorgon.runtime.speculation.policy import DraftPolicy
from gorgon.runtime.speculation.stepper import Stepper
from gorgon.runtime.text.text_stream import TextStream
from gorgon.runtime.text.tokenizer import Tokenizer

# Only rows with logits teach, so the texts start from a few words and not from a chat's whole prompt.
_OPENINGS = (
    *("Sure! Here is", "To solve this problem,", "There are several", "Once upon a time,", "```python\ndef"),
    *("The main difference", "Dear", "According to the", "Here are some tips", "The answer is", "As a", "In summary,"),
    *("To find the total", "The article", "I'm sorry,", "One of the most", "This function", "1. **", "It was"),
    *("The best way to", "Let's", "When you", "The government", "In the", "Scientists have", "If we", "She"),
    *('{"name":', "The history of", "Thank you for", "A good", "Step 1:"),
)
_SAMPLING = {"max_tokens": 96, "temperature": 0.8, "min_p": 0.05}
_TEXTS = 384  # at most; more would crowd the tables
_BATCH = 16  # a larger one is hardly faster on a CPU, and its last step would end late
_CONTEXT = 128


def warm(
    files: ModelFiles, device: Device, path: Path, seconds: float, threads: int | None = None, budget: int | None = None
) -> None:
    """Writes texts for that long, and saves what the drafter has learnt. `budget` is the user's `max_memory`.

    The time includes loading the model. One step runs even if none is left, or empty tables would be kept as warmed.
    """
    deadline = time.perf_counter() + seconds
    limits = files.manifest.limits
    tokenizer = Tokenizer(files.text)
    token_limit = min(tokenizer.size, files.manifest.vocabulary)
    memory = plan_memory(files.manifest, min(_CONTEXT, limits.context), device.memory_policy(budget))
    ended: queue.SimpleQueue[Delta | Exception] = queue.SimpleQueue()
    has_stepped = threading.Event()

    def sink(event: Delta | Exception) -> None:
        if isinstance(event, Exception) or event.finish_reason:
            ended.put(event)
        has_stepped.set()

    jobs = []
    for seed, opening in zip(range(_TEXTS), itertools.cycle(_OPENINGS)):
        tokens = [token for token in tokenizer.encode(opening) if token < token_limit][: memory.context // 2] or [0]
        options = Options.resolve({**_SAMPLING, "seed": seed}, {}, token_limit, limits)
        text = TextStream(tokenizer, tokens, (), continues_prompt=True)
        jobs.append(Generation(tokens, sink, options, memory.context, tokenizer.stop_ids, text, None))

    library = device.load(files, memory, threads)
    try:
        library.state.token_limit[0] = token_limit
        library.state.context_size[0] = memory.context
        stepper = Stepper(library, DraftPolicy(learning=Learning(kept=path, private=False), rows=1), trace=None)
    except BaseException:
        library.close()
        raise
    scheduler = Scheduler(memory.allocator(limits), min(_BATCH, limits.sequences), limits.rows, outputs=limits.outputs)
    loop = Loop(scheduler, stepper, max_queue=None)
    try:
        loop.submit(*jobs)
        has_stepped.wait()
        for _ in jobs:
            if isinstance(event := ended.get(timeout=max(deadline - time.perf_counter(), 0)), Exception):
                raise event
    except queue.Empty:
        pass  # the time is up
    finally:
        loop.close()
