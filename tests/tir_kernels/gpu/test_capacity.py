import pytest

from gorgon import GorgonError
from gorgon.formats.state import Capacity
from gorgon.tir_kernels.cuda.architectures import ARCHITECTURES
from gorgon.tir_kernels.cuda.schedules import CudaSchedules
from gorgon.tir_kernels.ops.linear import PackInput


@pytest.mark.parametrize(("rows", "outputs"), [(130, 0), (136, 20)])
def test_a_capacity_that_ends_within_a_tile_of_packed_rows_is_refused(rows, outputs):
    capacity = Capacity(sequences=1, rows=rows, context=64, vocabulary=32, outputs=outputs)
    schedules = CudaSchedules(ARCHITECTURES["sm_90"], capacity)
    with pytest.raises(GorgonError, match="multiples"):
        schedules.kernels(PackInput(77, "float"))
