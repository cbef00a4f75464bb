"""The formats that matrices are stored in. A new one is a class here, and a decoder in each back end."""

from gorgon.formats.weights.base import PANEL, InputPacking, WeightFormat
from gorgon.formats.weights.codes import Codes
from gorgon.formats.weights.floats import FloatFormat
from gorgon.formats.weights.integers import IntegerFormat
from gorgon.formats.weights.offset import OffsetFormat
from gorgon.formats.weights.symmetric import HalvesFormat, SymmetricFormat
from gorgon.formats.weights.table import FP4_LEVELS, IQ4_LEVELS, TableFormat

__all__ = ["INTEGER_FORMATS", "PANEL", "WEIGHT_FORMATS", "Codes", "InputPacking", "WeightFormat"]

INTEGER_FORMATS: dict[str, IntegerFormat] = {
    each.name: each
    for each in (
        SymmetricFormat("q8", bits=8),
        SymmetricFormat("q6", bits=6),
        SymmetricFormat("q5", bits=5),
        SymmetricFormat("q4", bits=4),
        HalvesFormat("q6_halves", bits=6),
        OffsetFormat("q5_offset", bits=5),
        OffsetFormat("q4_offset", bits=4),
        TableFormat("iq4", bits=4, table=IQ4_LEVELS),
        TableFormat("mxfp4", bits=4, table=FP4_LEVELS),
    )
}
WEIGHT_FORMATS: dict[str, WeightFormat] = {
    "f32": FloatFormat("f32", bits=32),
    "f16": FloatFormat("f16", bits=16),
    **INTEGER_FORMATS,
}
