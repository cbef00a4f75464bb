"""How far a row of attention sees."""

from tvm import tirx

from gorgon.formats.state import Place
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.ops.attention import CacheShape


def last_seen(cache: CacheShape, place: Array) -> Expr:
    """Returns the last position that a row sees: its own, or the end of its image."""
    return place[Place.POSITION] if cache.causal else tirx.max(place[Place.POSITION], place[Place.SHARED] - 1)
