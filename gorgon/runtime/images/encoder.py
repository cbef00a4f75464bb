"""Turns the images of the loop's sequences into rows, a pass of the library's encoder at a time.

Decoding and resizing run on a thread of their own, a pass ahead of the encoder.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from gorgon.errors import GorgonError
from gorgon.runtime.backends.base import Library
from gorgon.runtime.encoding import EncoderPass
from gorgon.runtime.images.base import EncodedImage, ImagePass, PromptImage
from gorgon.runtime.jobs import Job
from gorgon.runtime.scheduling.sequence import NONE

RECENT_IMAGE_BYTES = 64 << 20  # the largest image of the widest model fits
_LEAD = 4096  # how far along a prompt, in tokens, encoding may get ahead of the steps


@dataclass
class _Encoding:
    """The image that is under way."""

    image: PromptImage
    first_row: int  # the prefix cache has those before it
    passes: Iterator[ImagePass]
    next_pass: Future[ImagePass | None]
    rows: np.ndarray | None = None


class ImageEncoder:
    """Encodes one image at a time, and keeps its rows for as long as any job has yet to run them.

    The latest rows stay after that, since the prefix cache lacks those that share a page with a new question.
    Jobs take turns, an image each. All but `admit` belongs to the loop's thread.
    """

    def __init__(
        self, library: Library, encode: Callable[[EncoderPass], np.ndarray], wake: Callable[[], None], recent_bytes: int
    ) -> None:
        """`wake` is called, on any thread, when a pass has been prepared. Unneeded rows may take `recent_bytes`."""
        self.encoded: OrderedDict[bytes, EncodedImage] = OrderedDict()  # by digest, the least recently sent first
        self.thread: threading.Thread | None = None  # the worker's, which starts with the first image
        self._library = library
        self._encode = encode
        self._wake = wake
        self._recent_bytes = recent_bytes
        self._worker = ThreadPoolExecutor(1, "gorgon-images", initializer=self._note_thread)
        self._jobs: list[Job] = []  # that have images, the next to be served first
        self._needed: set[bytes] = set()  # the digests of their images ahead
        self._current: _Encoding | None = None

    @property
    def is_preparing(self) -> bool:
        """Whether it can do nothing until its worker wakes the loop."""
        return self._current is not None and not self._current.next_pass.done()

    @property
    def has_pass(self) -> bool:
        return self._current is not None and self._current.next_pass.done()

    def admit(self, job: Job) -> None:
        """Tells the job where its rows will be and which must run together. Raises if no step holds those."""
        job.encoded = self.encoded
        if most := self._library.manifest.limits.whole_rows:
            job.whole_runs = [run for image in job.images for run in image.runs]
            if (longest := max(map(len, job.whole_runs), default=0)) > most:
                raise GorgonError(f"an image has {longest} rows and the model takes {most}; use a smaller image size")

    def add(self, jobs: Sequence[Job]) -> None:
        self._jobs += [job for job in jobs if job.images]
        for digest in (image.digest for job in jobs for image in job.images):
            if digest in self.encoded:
                self.encoded.move_to_end(digest)

    def update(self) -> None:
        """Drops what no job needs any more, and starts on the next image that a running job lacks."""
        if not self._jobs:
            return
        self._jobs = [job for job in self._jobs if not job.done]
        needed = {image.digest for job in self._jobs for image in _images_ahead(job)}
        if needed != self._needed:
            self._needed = needed
            self._evict()
        if self._current and self._current.image.digest not in needed:
            self._current = None
        if not self._current:
            self._start_next()

    def run_pass(self) -> None:
        """Runs the pass that has been prepared. If that fails, so do the jobs that need its image."""
        current = self._current
        assert current, "there is a pass"
        try:
            if part := current.next_pass.result():
                current.next_pass = self._prepare(current.passes)
                results = self._encode(part.encoder)
                if current.rows is None:
                    current.rows = np.zeros((len(current.image.positions), results.shape[1]), np.float32)
                current.rows[part.rows] = results
                return
            assert current.rows is not None, "some pass yields each row"
            self.encoded[current.image.digest] = EncodedImage(current.first_row, current.rows)
        except Exception as error:
            for job in self._jobs:
                if not job.done and any(image.digest == current.image.digest for image in _images_ahead(job)):
                    job.fail(error)
        self._current = None

    def close(self) -> None:
        """Waits for the worker, which may be loading the library's encoder."""
        self._worker.shutdown(cancel_futures=True)
        self._jobs = []
        self._current = None
        self.encoded.clear()

    def _note_thread(self) -> None:
        self.thread = threading.current_thread()

    def _evict(self) -> None:
        room = self._recent_bytes
        for digest, image in reversed(list(self.encoded.items())):
            if digest not in self._needed and (room := room - image.rows.nbytes) < 0:
                del self.encoded[digest]

    def _start_next(self) -> None:
        for job in self._jobs:
            if job.slot != NONE and not job.decoding and (missing := job.missing_rows()):
                image, first_row = missing
                if image.positions[first_row] - job.computed > _LEAD:
                    continue
                passes = self._passes(image, first_row)
                self._current = _Encoding(image, first_row, passes, self._prepare(passes))
                self._jobs.remove(job)
                self._jobs.append(job)
                return

    def _passes(self, image: PromptImage, first_row: int) -> Iterator[ImagePass]:
        """All of this runs on the worker, so converting the encoder's weights stalls no step either."""
        self._library.load_encoder()
        yield from (part for part in image.passes() if part.rows.max() >= first_row)

    def _prepare(self, passes: Iterator[ImagePass]) -> Future[ImagePass | None]:
        future = self._worker.submit(lambda: next(passes, None))
        future.add_done_callback(lambda _: self._wake())
        return future


def _images_ahead(job: Job) -> list[PromptImage]:
    """Returns the images that the job has yet to pass. One without a slot may have to start from the beginning."""
    computed = 0 if job.slot == NONE else job.computed
    return [image for image in job.images if image.positions[-1] >= computed]
