"""What each back end rounds beyond float32 arithmetic, and the bounds on an element's error that follow from it."""

from dataclasses import dataclass

import numpy as np

from gorgon.formats.weights import PANEL
from gorgon.formats.weights.planes import QUANTIZED_GROUP
from gorgon.tir_kernels.ops.activations import GATE_FUNCTIONS, ClampedSwiglu, activate, activated_width
from tests.tir_kernels.ops.lockstep import FLOAT32_ERROR

FLOAT16_ERROR = 2.0**-11  # relative, of rounding to nearest
_SUM_ERROR = 2.0**-20  # of a float32 dot product, relative to the sum of its terms' magnitudes
_SUBNORMAL_ERROR = 2.0**-37  # relative to a row's largest value, which is scaled to 2**13 or more before float16
_INT8_ERROR = 0.5001 / 127  # half a step, relative to a group's largest value
_STEEPEST_ACTIVATION = 1.13  # GELU's slope; SiLU's is less


@dataclass(frozen=True)
class Rounding:
    int8_inputs: bool = False  # a matmul with quantised weights rounds its input to int8, in groups
    float16: bool = False  # both sides of a matmul, and attention's queries and probabilities, are float16
    missing_formats: frozenset[str] = frozenset()  # that it refuses to compile

    def packing_error(self, x, packing):
        """Bounds how far `PackInput` moves each element."""
        magnitudes = np.abs(x).astype(float)
        if self.float16:
            return FLOAT16_ERROR * magnitudes + _SUBNORMAL_ERROR * magnitudes.max(axis=1, keepdims=True)
        if self.int8_inputs and packing != "float":
            peaks = np.maximum.reduceat(magnitudes, np.arange(0, x.shape[1], QUANTIZED_GROUP), axis=1)
            return _INT8_ERROR * peaks.repeat(QUANTIZED_GROUP, axis=1)[:, : x.shape[1]]
        return np.zeros_like(magnitudes)

    def matmul_error(self, op, x, x_error, weight, bias=None):
        """Bounds the error of each element of a `Matmul`, whose packed input is within `x_error` of `x`."""
        matrix = op.format.decode(weight)[:, : op.in_features].astype(float)
        scales_in_float16 = self.float16 and op.format.input_packing != "float"
        relative = _SUM_ERROR + (FLOAT16_ERROR if scales_in_float16 else 0)
        error = (x_error + relative * np.abs(x)) @ np.abs(matrix).T
        sums = x @ matrix.T + (0 if bias is None else bias)
        if isinstance(op.activation, ClampedSwiglu):
            gate_error, up_error = _halves(error)
            error = (op.activation.limit + 1) * (_STEEPEST_ACTIVATION * gate_error + up_error + FLOAT32_ERROR)
        elif op.activation == "relu2":
            error = (2 * np.abs(sums) + error) * error
        elif op.activation in GATE_FUNCTIONS:
            gate, up = _halves(sums)
            gate_error, up_error = _halves(error)
            function_error = _STEEPEST_ACTIVATION * gate_error + FLOAT32_ERROR
            function = np.abs(activate(GATE_FUNCTIONS[op.activation], gate))
            error = function * up_error + function_error * (np.abs(up) + up_error)
        elif op.activation:
            error = _STEEPEST_ACTIVATION * error + FLOAT32_ERROR
        return error[:, : activated_width(op.out_features, op.activation)]

    def attention_error(self, largest_value):
        """Bounds the error of attention whose queries float16 holds exactly."""
        return 3 * FLOAT32_ERROR + (FLOAT16_ERROR * largest_value if self.float16 else 0)


ROUNDING = {
    "cpu": Rounding(int8_inputs=True),
    "cuda": Rounding(float16=True, missing_formats=frozenset({"f32"})),
}


def exactly_packed(rng, rows, width):
    """Returns rows that no packing changes, so that their products can be held to far less than its rounding.

    They are integers up to 127, which each group reaches, times a power of two for each row and group.
    """
    groups = np.arange(width) // QUANTIZED_GROUP
    integers = rng.integers(-127, 128, (rows, width))
    integers[:, ::QUANTIZED_GROUP] = rng.choice([-127, 127], (rows, groups[-1] + 1))
    exponents = rng.integers(-8, -5, (rows, groups[-1] + 1))
    return np.float32(integers * 2.0 ** exponents[:, groups])


def _halves(sums):
    """Returns the gate's and the up projection's columns of whole panels."""
    is_gate = np.arange(sums.shape[1]) % PANEL < PANEL // 2
    return sums[:, is_gate], sums[:, ~is_gate]
