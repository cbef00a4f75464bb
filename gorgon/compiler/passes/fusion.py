"""Fusions, which merge operators so that one kernel does their work in one pass over memory. Each is optional."""

from dataclasses import replace
from typing import Any

from tvm import relax

from gorgon.compiler.operators import OperatorCall, Tensor, dimensions, row_width
from gorgon.compiler.passes.rewriting import Binding, Sweep, new_binding, sweep_pass
from gorgon.formats.weights.planes import QUANTIZED_GROUP
from gorgon.tir_kernels.ops.activations import Activation, projected_width
from gorgon.tir_kernels.ops.attention import PagedAttention
from gorgon.tir_kernels.ops.linear import Activate, Dequantize, Matmul, PackInput
from gorgon.tir_kernels.ops.norms import Norm
from gorgon.tir_kernels.ops.rows import Add

_ACTIVATIONS: dict[str, Activation] = {
    "relax.nn.silu": "silu",
    "relax.nn.gelu": "gelu",
    "relax.nn.gelu_tanh": "gelu_tanh",
}


def fuse_dequantize_matmul() -> Any:
    """x @ dequantize(w) becomes matmul(pack_input(x), w), so that the weights are never expanded."""
    packed_inputs: dict[tuple[Sweep, Tensor, PackInput], Binding] = {}  # matmuls of one input share its packed form

    def rule(sweep: Sweep, binding: Binding) -> None:
        if binding.callee != "relax.matmul":
            return
        x, expanded = binding.value.args
        source = sweep.producer(expanded)
        if not (row_width(x) and source and source.call and isinstance(weight := source.call.operator, Dequantize)):
            return
        pack = PackInput(weight.in_features, weight.format.input_packing)
        fresh = new_binding("packed", OperatorCall(pack, {"x": x}))
        packed = packed_inputs.setdefault((sweep, x, pack), fresh)
        matmul = Matmul(weight.format, weight.out_features, weight.in_features)
        call = OperatorCall(matmul, {"x": packed.variable, **source.call.inputs})
        sweep.redefine(binding, call.to_relax(), before=[fresh] if packed is fresh else [])
        if all(map(sweep.is_replaced, sweep.users(source))):
            sweep.remove(source)

    return sweep_pass("FuseDequantizeMatmul", rule)


def fuse_matmul_epilogue() -> Any:
    """A matmul adds its bias and applies its activation while the sums are still in cache."""

    def rule(sweep: Sweep, binding: Binding) -> None:
        if not (binding.call and isinstance(matmul := binding.call.operator, Matmul)):
            return
        if matmul.bias or matmul.activation:
            return
        inputs = dict(binding.call.inputs)
        covered = [binding]
        user = sweep.sole_user(binding)
        if user and (bias := _bias(sweep, user, matmul.out_features)) is not None:
            matmul = replace(matmul, bias=True)
            inputs["bias"] = bias
            covered.append(user)
            user = sweep.sole_user(user)
        if user and user.callee in _ACTIVATIONS:
            matmul = replace(matmul, activation=_ACTIVATIONS[user.callee])
            covered.append(user)
        elif user and user.call and isinstance(activate := user.call.operator, Activate):
            outputs = projected_width(activate.width, activate.activation)
            matmul = replace(matmul, activation=activate.activation, out_features=outputs)
            covered.append(user)
        if len(covered) > 1:
            _merge(sweep, covered, OperatorCall(matmul, inputs))

    return sweep_pass("FuseMatmulEpilogue", rule)


def _bias(sweep: Sweep, binding: Binding, width: int) -> Tensor | None:
    """Returns the vector that a binding adds, if it is a weight. Only those are padded to whole panels."""
    if binding.callee != "relax.add":
        return None
    vector = binding.value.args[1]
    is_parameter = isinstance(vector, relax.Var) and sweep.producer(vector) is None
    return vector if is_parameter and vector.ty.ndim == 1 and dimensions(vector) == [width] else None


def fuse_norm_packing() -> Any:
    """A norm that feeds only a matmul writes that matmul's packed input."""

    def rule(sweep: Sweep, binding: Binding) -> None:
        if not (binding.call and isinstance(norm := binding.call.operator, Norm)) or norm.adds:
            return
        user = sweep.sole_user(binding)
        if user and user.call and isinstance(pack := user.call.operator, PackInput):
            _merge(sweep, [binding, user], OperatorCall(replace(norm, packing=pack.packing), binding.call.inputs))

    return sweep_pass("FuseNormPacking", rule)


def fuse_attention_packing() -> Any:
    """Attention that feeds only a matmul writes that matmul's packed input, if each head fills whole groups of it."""

    def rule(sweep: Sweep, binding: Binding) -> None:
        if not (binding.call and isinstance(attention := binding.call.operator, PagedAttention)):
            return
        if attention.cache.head_size % QUANTIZED_GROUP:
            return
        user = sweep.sole_user(binding)
        if user and user.call and isinstance(pack := user.call.operator, PackInput):
            _merge(sweep, [binding, user], replace(binding.call, operator=replace(attention, packing=pack.packing)))

    return sweep_pass("FuseAttentionPacking", rule)


def fuse_add_norm() -> Any:
    """A residual addition and the norm of its sum become one operator that yields both."""

    def rule(sweep: Sweep, binding: Binding) -> None:
        if not (binding.call and isinstance(add := binding.call.operator, Add)):
            return
        for user in sweep.users(binding):
            if not (user.call and isinstance(norm := user.call.operator, Norm)) or norm.adds:
                continue
            # The norm moves up to the addition, where only the function's parameters are sure to exist already.
            if any(sweep.producer(tensor) for name, tensor in user.call.inputs.items() if name != "x"):
                continue
            call = OperatorCall(replace(norm, addend_scale=add.scale), {**user.call.inputs, **binding.call.inputs})
            both = new_binding("add_norm", call)
            sweep.redefine(binding, relax.TupleGetItem(both.variable, 0), before=[both])
            sweep.redefine(user, relax.TupleGetItem(both.variable, 1))
            return

    return sweep_pass("FuseAddNorm", rule)


def _merge(sweep: Sweep, chain: list[Binding], call: OperatorCall) -> None:
    """Puts one call in the place of the last of some bindings, each of which feeds only the next."""
    for binding in chain[:-1]:
        sweep.remove(binding)
    sweep.redefine(chain[-1], call.to_relax())
