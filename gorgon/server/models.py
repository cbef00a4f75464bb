"""Lends a server's models to requests: loads them on demand, and unloads the least recently used to make room.

All state belongs to the event loop. Each load and unload has a thread, which reports back to it.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import logging
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gorgon.engine import Engine
from gorgon.errors import GorgonError
from gorgon.formats.embedder import Task
from gorgon.protocol.fields import InvalidField
from gorgon.runtime.options import resolve_numbers
from gorgon.server.budget import Budget, BudgetedEngine, Claim, Turns, trim_heap
from gorgon.server.errors import HttpError, HungUp, server_stopped
from gorgon.server.offers import Offer
from gorgon.server.served import ServedModel, Shortage, State
from gorgon.server.settings import Settings
from gorgon.support.host import available_cores

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    name: str  # as clients know it
    engine: Engine


@dataclass(frozen=True, eq=False)
class _Ticket:
    """A request's place in the queue for its model."""

    model: ServedModel
    granted: asyncio.Future[None]


class _Unwanted(Exception):
    """Ends a load for which no request waits any more."""


class Models:
    def __init__(self, offers: Sequence[Offer], settings: Settings) -> None:
        """A single model is loaded at once, and has the memory to itself."""
        self.all = [ServedModel(offer.name or "", offer.source, offer.options, offer.tasks) for offer in offers]
        self.only = self.all[0] if len(offers) == 1 else None
        self._settings = settings
        self._budget = Budget(len(offers))
        self._turns = Turns()
        self._queue: list[_Ticket] = []  # oldest first
        self._rooms: dict[ServedModel, concurrent.futures.Future[None]] = {}  # what each sized model's thread awaits
        self._in_the_way: list[ServedModel] = []  # of a request that waits for room
        self._clock = itertools.count(1)
        self._closed = False
        if model := self.only:
            engine = self._open(model, lambda claim: None)
            model.name = model.name or engine.name
            model.take_engine(engine)
        else:  # the checks that need no model
            resolve_numbers(dict(settings.request_defaults), vocabulary=1)

    @property
    def waiting(self) -> int:
        """The number of requests that wait for a load or for room."""
        return len(self._queue)

    @property
    def is_loading(self) -> bool:
        return any(model.state in (State.PREPARING, State.SIZED, State.LOADING) for model in self.all)

    def named(self, name: str) -> ServedModel:
        for model in self.all:
            if model.name == name:
                return model
        names = " or ".join(repr(model.name) for model in self.all)
        raise HttpError(404, f"there is no model {name[:100]!r}; ask for {names}", "model_not_found")

    def choose(self, name: object, task: Task) -> ServedModel:
        """Returns the model that a request's `model` field asks for. Without one, that is the first for the task."""
        if self.only or name in (None, ""):
            return next((model for model in self.all if task in model.tasks), self.all[0])
        if not isinstance(name, str):
            raise InvalidField("model", "model must be a string; give a name from /v1/models")
        return self.named(name)

    @contextlib.asynccontextmanager
    async def use(self, model: ServedModel, hang_up: Callable[[], Awaitable[object]]) -> AsyncIterator[LoadedModel]:
        """Holds the model for as long as a request runs. The request stops waiting for it if `hang_up` returns."""
        if self._closed:
            raise server_stopped()
        ticket = _Ticket(model, asyncio.get_running_loop().create_future())
        self._queue.append(ticket)
        try:
            self._dispatch()
            if not ticket.granted.done():
                await self._wait(ticket, hang_up)
            ticket.granted.result()
            assert model.engine
            yield LoadedModel(model.name, model.engine)
        finally:
            if not ticket.granted.done():
                self._queue.remove(ticket)
            elif not ticket.granted.exception():
                model.users -= 1
                if not model.users:
                    model.last_used = next(self._clock)
            self._dispatch()

    def is_awaited(self, name: str | None) -> bool:
        """Returns whether a request waits for this model's requests to end: for its memory, or to load it again."""
        awaited = [*self._in_the_way, *(ticket.model for ticket in self._queue)]
        return any(model.name == name for model in awaited)

    def close(self) -> None:
        """Ends every request with an error, and closes the engines. A load that is under way is not waited for."""
        self._closed = True
        for model in self.all:
            self._refuse(model, server_stopped())
            if model.engine:
                model.engine.close()

    async def _wait(self, ticket: _Ticket, hang_up: Callable[[], Awaitable[object]]) -> None:
        others = len(self._queue) - 1
        if others >= self._settings.max_queue:
            raise HttpError(429, f"{others} requests are waiting for their models; try again later", "queue_full")
        hung_up: asyncio.Future[Any] = asyncio.ensure_future(hang_up())
        try:
            done, _ = await asyncio.wait([ticket.granted, hung_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hung_up.cancel()
        if hung_up in done:
            raise HungUp

    def _dispatch(self) -> None:
        """Moves each waited-for model one stage on, in the order of the queue. It runs after every change."""
        if self._closed:
            return
        wanted = list(dict.fromkeys(ticket.model for ticket in self._queue))
        for model in self.all:
            if model.idle and not model.loaded:  # its engine has failed
                self._unload(model)
            elif model.state is State.SIZED and model not in wanted:
                self._rooms.pop(model).set_exception(_Unwanted())
                model.state = State.PREPARING  # until its thread has ended
        shortages: dict[str, Shortage] = {}  # by back end, that of the oldest request which lacks room there
        for model in wanted:
            if model.state is State.UNLOADED:
                self._load(model)
            elif (model.loaded or model.state is State.SIZED) and self._find_room(model, shortages):
                self._admit(model)
        self._in_the_way = [other for shortage in shortages.values() for other in shortage.in_the_way]

    def _find_room(self, model: ServedModel, shortages: dict[str, Shortage]) -> bool:
        """Returns whether the model may have its memory now. If it is first in line, it starts to make room.

        The models in the way of the oldest request take no new ones, so that it cannot starve. The others go on.
        """
        if model.claim is None:
            return True
        shortage = Shortage.of(model, self.all)
        if older := shortages.get(model.claim.backend):
            return not shortage.in_the_way and older.let_pass(model)
        if not shortage.in_the_way:
            return True
        shortages[model.claim.backend] = shortage
        if all(other.idle or other.state is State.UNLOADING for other in shortage.in_the_way):
            for other in shortage.in_the_way:
                self._unload(other)
        return False

    def _admit(self, model: ServedModel) -> None:
        """Lets a sized model load, or gives a loaded one to all that wait for it, so that one load serves them all."""
        model.last_used = next(self._clock)
        if model.state is State.SIZED:
            model.state = State.LOADING
            self._rooms.pop(model).set_result(None)
            return
        for ticket in self._take_tickets(model):
            model.users += 1
            ticket.granted.set_result(None)

    def _refuse(self, model: ServedModel, error: HttpError) -> None:
        for ticket in self._take_tickets(model):
            ticket.granted.set_exception(error)

    def _take_tickets(self, model: ServedModel) -> list[_Ticket]:
        taken = [ticket for ticket in self._queue if ticket.model is model]
        self._queue = [ticket for ticket in self._queue if ticket.model is not model]
        return taken

    def _load(self, model: ServedModel) -> None:
        loop = asyncio.get_running_loop()
        began = time.perf_counter()

        def await_room(claim: Claim) -> None:
            room: concurrent.futures.Future[None] = concurrent.futures.Future()
            loop.call_soon_threadsafe(sized, claim, room)
            room.result()

        def sized(claim: Claim, room: concurrent.futures.Future[None]) -> None:
            model.claim = claim
            model.state = State.SIZED
            self._rooms[model] = room
            self._dispatch()
            busy = [other.name for other in Shortage.of(model, self.all).in_the_way if other.users]
            if busy and model.state is State.SIZED:
                _logger.info("Waiting to load %s until the requests to %s have ended", model.name, " and ".join(busy))

        def ended(outcome: Engine | Exception) -> None:
            if isinstance(outcome, Engine):
                model.take_engine(outcome)
                self._admit(model)  # it has its room, so it goes before whatever has begun to wait for that
                drafter = f", drafting with {outcome.drafter_note}" if outcome.drafter_note else ""
                seconds = time.perf_counter() - began
                _logger.info("Loaded %s in %.1f s, on %s%s", model.name, seconds, outcome.device_note, drafter)
            else:
                model.state = State.UNLOADED
                if not isinstance(outcome, _Unwanted):
                    self._refuse(model, _load_failure(model, outcome))

        model.state = State.PREPARING
        self._on_thread(lambda: self._open(model, await_room), ended)

    def _unload(self, model: ServedModel) -> None:
        def dropped(_: object) -> None:
            model.drop_engine()
            _logger.info("Unloaded %s", model.name)
            self._on_thread(trim_heap, lambda _: None)

        if model.state is State.LOADED and model.engine:
            model.state = State.UNLOADING
            self._on_thread(model.engine.close, dropped)

    def _open(self, model: ServedModel, await_room: Callable[[Claim], None]) -> Engine:
        options = {**model.options, "max_queue": self._settings.max_queue}
        if self.only:
            engine = Engine(model.source, **options)
        else:
            engine = BudgetedEngine(model.source, self._budget, await_room, **options)
            library = engine.library
            if library.threads and 2 * library.threads > available_cores():
                library.turn = self._turns
        engine.limits_formats = self._settings.format_limits
        if "generate" not in engine.tasks:
            return engine
        try:  # bad defaults would fail every request
            engine.prepare([0], lambda event: None, self._settings.request_defaults)
            with contextlib.suppress(GorgonError):  # a request that needs a grammar is told
                engine.internals.grammars.token_trie()  # later, it would hold the GIL against running requests
        except BaseException:
            engine.close()
            raise
        return engine

    def _on_thread(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        """Hands the result or the error to `then`, on the event loop. The process may end before the work does."""
        loop = asyncio.get_running_loop()

        def finish(outcome: Any) -> None:
            then(outcome)
            self._dispatch()

        def run() -> None:
            try:
                outcome = work()
            except Exception as error:
                outcome = error
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(finish, outcome)

        threading.Thread(target=run, name="gorgon-models", daemon=True).start()


def _load_failure(model: ServedModel, error: Exception) -> HttpError:
    expected = isinstance(error, GorgonError)
    message = f"cannot load {model.name}: {error if expected else f'{type(error).__name__}; see the log'}"
    _logger.error("%s", message, exc_info=None if expected else error, extra={"label": "error"})
    return HttpError(503, message, "model_not_loaded")
