"""How a test says which operators it runs."""

import importlib
import inspect
from pathlib import Path

import pytest

from gorgon.tir_kernels.ops.base import Operator
from tests.support.programs import CAPACITY
from tests.tir_kernels.ops.rounding import ROUNDING


class Chain:
    """Operators that one entry point calls in order, with the scalars that they take.

    An input is the earlier output of the same name, and a packed input is the latest packed output. The test gives
    each other one, under its name or, to tell two apart, under the operator's name and its own: `matmul_weight`.
    """

    def __init__(self, *operators, **scalars):
        self.operators = operators
        self.scalars = scalars


class Case:
    """One or more entry points, each an operator or a `Chain`. They share the tensors that any of them updates.

    That is how opaque tensors are tested: what one entry point stores, another must read as the references do.
    """

    def __init__(self, main=None, *, name=None, capacity=CAPACITY, slow=False, **others):
        given = {"main": main, **others} if main else others
        self.chains = {key: Chain(each) if isinstance(each, Operator) else each for key, each in given.items()}
        self.operators = [operator for chain in self.chains.values() for operator in chain.operators]
        self.name = name or "-".join(operator.label for operator in self.operators)
        self.capacity = capacity
        self.slow = slow

    def operator(self, kind=Operator):
        """Returns its first operator of that class."""
        return next(operator for operator in self.operators if isinstance(operator, kind))

    @property
    def formats(self):
        """The names of the weight formats and K/V formats that it uses."""
        holders = [getattr(operator, "cache", operator) for operator in self.operators]
        return {holder.format.name for holder in holders if hasattr(holder, "format")}


def on(*cases):
    """Runs a test on each of these, which are cases, chains or operators."""
    whole = [case if isinstance(case, Case) else Case(case) for case in cases]
    parameters = [pytest.param(case, id=case.name, marks=[pytest.mark.slow] if case.slow else []) for case in whole]
    return pytest.mark.parametrize("case", parameters)


def default_cases(backend):
    """Yields the cases that run on a back end without the marker `slow`."""
    for path in Path(__file__).parent.glob("test_*.py"):
        module = importlib.import_module(f"{__package__}.{path.stem}")
        tests = [each for _, each in inspect.getmembers(module, inspect.isfunction)]
        marks = [mark for each in (module, *tests) for mark in getattr(each, "pytestmark", ())]
        parameters = [each for mark in marks if mark.args[:1] == ("case",) for each in mark.args[1]]
        for [case], *_ in parameters:
            if not (case.slow or case.formats & ROUNDING[backend].missing_formats):
                yield case
