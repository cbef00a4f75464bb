"""One model of a server, loaded or not, and the others that stand in its way."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gorgon.engine import Engine
from gorgon.formats.embedder import Tasks
from gorgon.server.budget import Claim


class State(enum.Enum):
    UNLOADED = enum.auto()
    PREPARING = enum.auto()  # downloading, compiling and converting, after which its size is known
    SIZED = enum.auto()  # waiting for room
    LOADING = enum.auto()
    LOADED = enum.auto()
    UNLOADING = enum.auto()


@dataclass(frozen=True)
class Totals:
    """Those figures of engines that only ever rise."""

    counts: Mapping[str, float] = field(default_factory=dict)
    stage_seconds: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, engine: Engine) -> "Totals":
        statistics = engine.statistics()
        counts = {name: getattr(statistics, name) for name in ("steps", "drafted_tokens", "accepted_tokens")}
        return cls(counts, engine.stage_seconds)

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(_added(self.counts, other.counts), _added(self.stage_seconds, other.stage_seconds))


@dataclass(eq=False)
class ServedModel:
    name: str  # as clients know it
    source: str
    options: Mapping[str, Any]
    tasks: Tasks
    state: State = State.UNLOADED
    engine: Engine | None = None  # while it is loaded or unloading
    claim: Claim | None = None  # a server's only model needs none
    users: int = 0  # requests that hold it
    last_used: int = 0  # a tick of the server's own clock
    loads: int = 0
    # These outlast an engine, and are None before the first.
    context: int | None = None
    sees_images: bool | None = None
    generation_defaults: Mapping[str, Any] | None = None
    earlier: Totals = field(default_factory=Totals)  # of the engines that it has had

    @property
    def loaded(self) -> bool:
        return self.state is State.LOADED and self.engine is not None and not self.engine.closed

    @property
    def idle(self) -> bool:
        return self.state is State.LOADED and not self.users

    @property
    def charge(self) -> int:
        """The bytes of the budget that it holds: all that it may fill while it is in use, or else what it has."""
        if self.claim is None or self.state in (State.UNLOADED, State.PREPARING, State.SIZED):
            return 0
        return self.claim.touched(self.engine) if self.engine and not self.users else self.claim.most

    def totals(self) -> Totals:
        return self.earlier + Totals.of(self.engine) if self.engine else self.earlier

    def take_engine(self, engine: Engine) -> None:
        self.state = State.LOADED
        self.engine = engine
        self.loads += 1
        self.tasks = engine.tasks
        self.context = engine.context_window_size
        self.sees_images = engine.sees_images
        self.generation_defaults = engine.tokenizer.generation_defaults

    def drop_engine(self) -> None:
        """Forgets the closed engine, but for its totals."""
        self.earlier = self.totals()
        self.state = State.UNLOADED
        self.engine = None


@dataclass
class Shortage:
    """What has to be unloaded before a model can have all of its claim."""

    in_the_way: list[ServedModel]
    spare: int  # bytes of the budget that are left over once it has

    @classmethod
    def of(cls, model: ServedModel, models: Sequence[ServedModel]) -> "Shortage":
        """Takes idle models before busy ones, the least recently used first, and none that need not go."""
        claim = model.claim
        assert claim
        others = [other for other in models if other.claim and other.claim.backend == claim.backend]
        others.remove(model)
        others.sort(key=lambda other: (other.state is State.UNLOADING, other.idle, -other.last_used))
        shortage = cls([], claim.budget - claim.most)
        for other in others:  # those that most deserve to stay come first
            if other.charge <= shortage.spare:
                shortage.spare -= other.charge
            else:
                shortage.in_the_way.append(other)
        return shortage

    def let_pass(self, model: ServedModel) -> bool:
        """Returns whether another model can take a request without adding to the wait, and if so counts it in."""
        assert model.claim
        growth = model.claim.most - model.charge
        if model in self.in_the_way or growth > self.spare:
            return False
        self.spare -= growth
        return True


def _added(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
    return {name: first.get(name, 0) + second.get(name, 0) for name in (*first, *second)}
