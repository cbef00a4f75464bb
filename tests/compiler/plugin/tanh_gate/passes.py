"""Passes whose effects a test can see."""

import ctypes

import tvm
from tvm import relax

from gorgon.compiler.passes.rewriting import sweep_pass


def tanh_to_sigmoid():
    def rule(sweep, binding):
        if binding.callee == "relax.tanh":
            sweep.redefine(binding, relax.op.sigmoid(binding.value.args[0]))

    return sweep_pass("TanhToSigmoid", rule)


def raising():
    def divide_by_zero(module, context):
        return 1 / 0

    return tvm.transform.module_pass(divide_by_zero, opt_level=0, name="Raising")


def crashing():
    def read_address_zero(module, context):
        return ctypes.string_at(0)

    return tvm.transform.module_pass(read_address_zero, opt_level=0, name="Crashing")
