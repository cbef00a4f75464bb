import functools
from contextlib import ExitStack

import pytest

from tests.support.programs import MACHINES, device, loaded  # noqa: F401
from tests.tir_kernels.ops.cases import Case
from tests.tir_kernels.ops.lockstep import Lockstep, program_of
from tests.tir_kernels.ops.rounding import ROUNDING


def _case_and_machine(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    is_in_suite = isinstance(parameters.get("case"), Case)
    return (parameters["case"], parameters["device"]) if is_in_suite else (None, None)


def _lacks_format(item):
    case, machine = _case_and_machine(item)
    return case and case.formats & ROUNDING[MACHINES[machine].backend].missing_formats


def pytest_collection_modifyitems(config, items):
    """Deselects the cases whose formats a back end refuses."""
    config.hook.pytest_deselected(items=[item for item in items if _lacks_format(item)])
    items[:] = [item for item in items if not _lacks_format(item)]


@pytest.fixture(scope="module")
def libraries(request, device, tmp_path_factory):  # noqa: F811
    """Gives the library of all the cases of one capacity that this run selects from the module."""
    with ExitStack() as stack:

        @functools.cache
        def library(machine, capacity):
            items = [item for item in request.session.items if item.path == request.path]
            selected = [case for case, where in map(_case_and_machine, items) if where == machine]
            cases = [case for case in dict.fromkeys(selected) if case.capacity == capacity]
            folder = tmp_path_factory.mktemp("operators")
            return Lockstep(stack.enter_context(loaded(program_of(cases), device, folder, capacity=capacity)), cases)

        yield library


@pytest.fixture
def lockstep(request, libraries, case):
    _, machine = _case_and_machine(request.node)
    return libraries(machine, case.capacity)


@pytest.fixture
def step(lockstep):
    return lockstep.new_step()


@pytest.fixture
def run(lockstep, case, step):
    """`Lockstep.run`, for this test's case and step."""
    return functools.partial(lockstep.run, case, step)


@pytest.fixture
def op(case):
    return case.operator()


@pytest.fixture
def rounding(device):  # noqa: F811
    return ROUNDING[device.backend]
