"""The formats that matrices are stored in. A new one is a class here, and a decoder in each back end."""

from gorgon.formats.weights.base import PANEL, InputPacking, WeightFormat
from gorgon.formats.weights.floats import FloatFormat
from gorgon.formats.weights.symmetric import SymmetricFormat

__all__ = ["PANEL", "WEIGHT_FORMATS", "InputPacking", "WeightFormat"]

WEIGHT_FORMATS: dict[str, WeightFormat] = {
    each.name: each
    for each in (
        FloatFormat("f32", bits=32),
        FloatFormat("f16", bits=16),
        SymmetricFormat("q8", bits=8),
        SymmetricFormat("q6", bits=6),
        SymmetricFormat("q5", bits=5),
        SymmetricFormat("q4", bits=4),
    )
}
