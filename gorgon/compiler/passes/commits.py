"""BatchCommits: joins the commits of recurrent layers with one rule, for a back end whose launches are dear."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax

from gorgon.compiler.operators import OperatorCall
from gorgon.compiler.passes.rewriting import Binding, Sweep, new_binding, straight_line
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.ops.recurrent import CommitState


def batch_commits(most_layers: int) -> Any:
    def transform(function: Any, module: Any, context: Any) -> Any:
        sweep = Sweep(function)
        for commits in _independent_commits(sweep, function):
            size = ceil_div(len(commits), ceil_div(len(commits), most_layers))  # batches of one size share a kernel
            for start in range(0, len(commits), size):
                _join(sweep, commits[start : start + size])
        return sweep.run(lambda sweep, binding: None)

    return relax.transform.function_pass(transform, opt_level=0, name="BatchCommits")


def _independent_commits(sweep: Sweep, function: Any) -> list[list[tuple[Binding, OperatorCall]]]:
    """Returns the commits that may share a call. Only the function's results use them, so each can be put off."""
    alike = defaultdict(list)
    for each in straight_line(function):
        binding = sweep.producer(each.var)
        if binding and (call := binding.call) and isinstance(call.operator, CommitState) and call.operator.layers == 1:
            if all(user.variable.same_as(function.body.body) for user in sweep.users(binding)):
                alike[call.operator, call.inputs["lines"], *call.step].append((binding, call))
    return list(alike.values())


def _join(sweep: Sweep, commits: list[tuple[Binding, OperatorCall]]) -> None:
    """The joint call takes the place of the last."""
    *earlier, (last, call) = commits
    if not earlier:
        return
    assert isinstance(call.operator, CommitState)
    operator = replace(call.operator, layers=len(commits))
    inputs = {"lines": call.inputs["lines"]}
    for names, (_, each) in zip(operator.layer_names, commits, strict=True):
        inputs |= {own: each.inputs[name] for name, own in names.items()}
    joint = new_binding(operator.name, replace(call, operator=operator, inputs=inputs))
    states = [tvm.ir.TupleGetItem(joint.variable, layer) for layer in range(len(commits))]
    moved = [Binding(binding.variable, state) for (binding, _), state in zip(earlier, states, strict=False)]
    for binding, _ in earlier:
        sweep.remove(binding)
    sweep.redefine(last, states[-1], before=[joint, *moved])
