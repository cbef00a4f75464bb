"""The precision policy: which format each matrix gets.

A matrix that its checkpoint has quantised keeps that format. Any other's follows from its role and its depth alone, and
never from its values.
"""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gorgon.formats.kv import KV_FORMATS, KvFormat
from gorgon.formats.recipes import EXPERT, Source

# A few huge activations are born in the first MLPs and cancelled in the last, and magnify those weights' errors.
_FIRST_SENSITIVE_OUTPUTS = 4  # layers
_LAST_SENSITIVE_OUTPUTS = 1
_LAST_SENSITIVE_INPUTS = 2


class MatrixRole(enum.Enum):
    """What a layer uses a matrix for."""

    OTHER = enum.auto()
    VOCABULARY = enum.auto()  # an embedding or an output layer, whose errors reach the logits directly
    ATTENTION_INPUT = enum.auto()  # the query, key and value projections: small, and the most sensitive per weight
    MLP_INPUT = enum.auto()
    MLP_OUTPUT = enum.auto()
    EXPERT = enum.auto()
    ROUTER = enum.auto()  # a small error changes which experts run
    RECURRENT_GATE = enum.auto()  # it sets a decay or a time step, whose errors compound from token to token


@dataclass(frozen=True)
class Precision:
    quantization: str
    depth: int = 0  # the model's number of layers, if q4 may spend more bits where they matter
    layer: int | None = None  # whose matrices are being declared
    kv_cache: str = "auto"
    stored: Mapping[str, str] = field(default_factory=dict, compare=False)  # formats, by the checkpoint's names

    @property
    def kv_format(self) -> KvFormat:
        return KV_FORMATS[self.float_format if self.kv_cache == "auto" else self.kv_cache]

    @property
    def float_format(self) -> str:
        """The format of what is not quantised."""
        return "f32" if self.quantization == "f32" else "f16"

    def format(self, role: MatrixRole, sources: Sequence[Source] = ()) -> str:
        """Returns the name of the weight format for a matrix in that role, which joins those sources."""
        formats = {self._stored_format(source) for source in sources}
        wanted = {format or self._by_role(role) for format in formats or {None}}
        if len(wanted) == 1:
            return wanted.pop()
        return next((name for name in ("f32", "f16") if name in wanted), "q8")  # wide enough for all of them

    def _stored_format(self, source: Source) -> str | None:
        for name in source.names:
            if format := self.stored.get(name.replace(EXPERT, "0")):
                return format
        return self._stored_format(source.otherwise) if source.otherwise else None

    def _by_role(self, role: MatrixRole) -> str:
        if role in (MatrixRole.ROUTER, MatrixRole.RECURRENT_GATE):
            return self.float_format
        if self.quantization != "q4":
            return self.quantization
        if role is MatrixRole.VOCABULARY:
            return "q6" if self.depth else "q8"
        if not self.depth or self.layer is None:
            return "q4"
        layers_left = self.depth - self.layer  # this one included
        if role is MatrixRole.MLP_INPUT and layers_left <= _LAST_SENSITIVE_INPUTS:
            return "q6"
        is_outer = self.layer < _FIRST_SENSITIVE_OUTPUTS or layers_left <= _LAST_SENSITIVE_OUTPUTS
        if role is MatrixRole.MLP_OUTPUT and is_outer:
            return "q6"
        return "q5" if role is MatrixRole.ATTENTION_INPUT else "q4"


def tower_quantization(quantization: str) -> str:
    """A vision tower meets thousands of rows at once, so four bits would make it no faster, and far less exact."""
    return "q8" if quantization == "q4" else quantization
