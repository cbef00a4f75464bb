"""No operator may lack a kernel on any back end, or a case in this suite."""

import importlib
import inspect
import pkgutil

import pytest

from gorgon.compiler.backends import find_backend
from gorgon.compiler.backends.base import VariantBuild
from gorgon.compiler.request import LibraryRequest
from gorgon.formats.backends import BACKENDS, Target
from gorgon.formats.kv import KV_FORMATS
from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.tir_kernels import ops
from gorgon.tir_kernels.ops.attention import PagedAttention
from gorgon.tir_kernels.ops.base import Operator
from gorgon.tir_kernels.ops.linear import Matmul
from gorgon.tir_kernels.ops.recurrent import StateUpdate
from gorgon.tir_kernels.ops.rules import Rule
from tests.support.programs import CAPACITY, MACHINES
from tests.tir_kernels.ops.cases import default_cases
from tests.tir_kernels.ops.rounding import ROUNDING


def specs(base):
    """Returns the subclasses of `base` that the package of operators defines."""
    modules = [importlib.import_module(each.name) for each in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")]
    classes = {each for module in modules for _, each in inspect.getmembers(module, inspect.isclass)}
    return {each for each in classes if issubclass(each, base) and each is not base}


@pytest.mark.parametrize("name", BACKENDS)
def test_a_back_end_has_a_schedule_for_every_operator(name):
    backend = find_backend(name)
    for variant in backend.variants:
        request = LibraryRequest({}, "f16", Target(name, (variant,)))
        schedules = backend.schedules(VariantBuild(request, variant, CAPACITY, (), None, None))
        assert specs(Operator) - schedules.table.keys() == set()


@pytest.mark.parametrize("name", BACKENDS)
def test_every_operator_rule_and_format_runs_on_a_back_end_by_default(name):
    assert any(machine.backend == name and not machine.marks for machine in MACHINES.values())
    operators = [operator for case in default_cases(name) for operator in case.operators]

    def of_kind(kind):
        return [operator for operator in operators if isinstance(operator, kind)]

    missing = ROUNDING[name].missing_formats
    assert {type(operator) for operator in operators} == specs(Operator)
    assert {type(operator.rule) for operator in of_kind(StateUpdate)} == specs(Rule)
    assert {operator.format.name for operator in of_kind(Matmul)} == WEIGHT_FORMATS.keys() - missing
    assert {operator.cache.format.name for operator in of_kind(PagedAttention)} == KV_FORMATS.keys() - missing
