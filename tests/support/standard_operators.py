"""Expressions of standard Relax operators, for which no one has written a kernel, each with its twin in torch."""

import torch
from tvm import relax
from tvm.relax import op

from gorgon.compiler.graph import Program
from tests.support.programs import host_rows

WIDTH = 21
HEADS = 3


def number(value):
    return relax.const(value, "float32")


def by_head(g, x):
    rows = x.ty.shape.values[0]
    return g.emit(op.reshape(x, (rows, HEADS, WIDTH // HEADS)))


def half(x):
    return op.astype(x, "float16")


def half_arithmetic(g, x, y):
    """Each of these is rounded correctly, so that all back ends must agree."""
    root = op.sqrt(op.abs(half(x)))
    product = op.multiply(op.subtract(root, half(y)), relax.const(0.3, "float16"))
    return op.astype(op.where(op.less(half(x), half(y)), op.maximum(product, half(x)), root), "float32")


def half_arithmetic_in_torch(x, y):
    root = x.half().abs().sqrt()
    product = (root - y.half()) * torch.tensor(0.3).half()
    return product.maximum(x.half()).where(x.half() < y.half(), root).double()


# Each has the Relax expression of two tensors [rows, WIDTH], and the same in torch.
CASES = {
    "multiply": (lambda g, x, y: op.multiply(x, y), lambda x, y: x * y),
    "divide": (lambda g, x, y: op.divide(op.subtract(x, y), op.exp(y)), lambda x, y: (x - y) / y.exp()),
    "scalars": (
        lambda g, x, y: op.add(op.multiply(x, number(3)), op.multiply(y, number(0.5))),
        lambda x, y: 3 * x + y / 2,
    ),
    "tanh": (lambda g, x, y: op.tanh(x), lambda x, y: x.tanh()),
    "sigmoid": (lambda g, x, y: op.sigmoid(x), lambda x, y: x.sigmoid()),
    "silu": (lambda g, x, y: op.nn.silu(x), lambda x, y: torch.nn.functional.silu(x)),
    "gelu": (lambda g, x, y: op.nn.gelu(x), lambda x, y: torch.nn.functional.gelu(x)),
    "gelu_tanh": (lambda g, x, y: op.nn.gelu_tanh(x), lambda x, y: torch.nn.GELU("tanh")(x)),
    "relu_squared": (lambda g, x, y: op.square(op.nn.relu(x)), lambda x, y: x.relu() ** 2),
    "log_and_roots": (
        lambda g, x, y: op.add(op.log(op.abs(x)), op.multiply(op.sqrt(op.abs(y)), op.rsqrt(op.abs(x)))),
        lambda x, y: x.abs().log() + y.abs().sqrt() * x.abs().rsqrt(),
    ),
    "power": (lambda g, x, y: op.power(op.abs(x), y), lambda x, y: x.abs() ** y),
    "sine": (lambda g, x, y: op.add(op.sin(x), op.cos(y)), lambda x, y: x.sin() + y.cos()),
    "clip": (lambda g, x, y: op.clip(x, -0.5, 0.25), lambda x, y: x.clamp(-0.5, 0.25)),
    "where": (lambda g, x, y: op.where(op.greater(x, y), x, op.negative(y)), lambda x, y: x.where(x > y, -y)),
    "broadcast_column": (
        lambda g, x, y: op.subtract(x, op.max(y, axis=[1], keepdims=True)),
        lambda x, y: x - y.amax(1, keepdim=True),
    ),
    "sum": (lambda g, x, y: op.sum(by_head(g, x), axis=[2]), lambda x, y: x.unflatten(1, (HEADS, -1)).sum(2)),
    "mean": (lambda g, x, y: op.mean(x, axis=[1], keepdims=True), lambda x, y: x.mean(1, keepdim=True)),
    "variance": (lambda g, x, y: op.variance(x, axis=[1]), lambda x, y: x.var(1, correction=0)),
    "softmax": (lambda g, x, y: op.nn.softmax(op.multiply(x, number(50))), lambda x, y: (50 * x).softmax(1)),
    "log_softmax": (lambda g, x, y: op.nn.log_softmax(x), lambda x, y: x.log_softmax(1)),
    "matmul": (
        lambda g, x, y: op.matmul(by_head(g, x), op.permute_dims(by_head(g, y), (0, 2, 1))),
        lambda x, y: x.unflatten(1, (HEADS, -1)) @ y.unflatten(1, (HEADS, -1)).mT,
    ),
    "split": (
        lambda g, x, y: op.multiply(g.emit(op.split(x, 3, axis=1))[2], g.emit(op.split(y, 3, axis=1))[0]),
        lambda x, y: x.chunk(3, 1)[2] * y.chunk(3, 1)[0],
    ),
    "float16": (lambda g, x, y: op.astype(half(x), "float32"), lambda x, y: x.half().double()),
    "float16_arithmetic": (half_arithmetic, half_arithmetic_in_torch),
    "integers": (
        lambda g, x, y: op.astype(op.maximum(op.astype(x, "int64"), op.astype(y, "int64")), "float32"),
        lambda x, y: x.long().maximum(y.long()).double(),
    ),
    "slice": (lambda g, x, y: op.strided_slice(x, [1], [2], [19], [4]), lambda x, y: x[:, 2:19:4]),
    "concat_heads": (
        lambda g, x, y: op.concat([by_head(g, x), by_head(g, y)], axis=2),
        lambda x, y: torch.cat([x.unflatten(1, (HEADS, -1)), y.unflatten(1, (HEADS, -1))], 2),
    ),
}


def program_of(expressions):
    program = Program()
    with program.entry_point("run") as g:
        x = host_rows(g, "x", WIDTH)
        y = host_rows(g, "y", WIDTH)
        for name, expression in expressions.items():
            g.publish(name, g.emit(expression(g, x, y)))
    return program


EXPRESSIONS = {name: expression for name, (expression, _) in CASES.items()}
