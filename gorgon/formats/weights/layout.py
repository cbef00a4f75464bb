"""How matrices and their inputs lie in memory. Every instruction set reads the same layout. Needs no TVM.

A weight [outputs, inputs] is cut into panels of 32 outputs and groups of inputs, and stored as
[panel][group][block], so that a thread reads one forward stream.

  f32, f16  block = [8 inputs][32 outputs]
  q8        block = [8 words][32 outputs][4 inputs] as bytes (value + 128), then 32 float16 scales
  q4        block = [4 words][32 outputs][4 inputs] as bytes, then 32 float16 scales; word i holds input word 2i in
            its low nibbles and 2i + 1 in its high ones (value + 8)
  q5, q6    as q8 with each byte's low 3 or 2 bits zero, and not stored: the high nibbles lie as in q4, then 1 or 2
            words hold the bits below them, input word 0's in the lowest bits of the first word's bytes; then the scales

A matmul's input is packed as [group][row][record]: 8 floats, or for quantised weights the 11 words named below.
"""

from dataclasses import dataclass

PANEL = 32

RECORD_VALUES = 8  # words of four int8 values each
RECORD_SCALE = 8  # float32
RECORD_OFFSET = {8: 9, 4: 10}  # by decoded bits: -bias * sum(values), which undoes the weights' bias
RECORD_WORDS = 11


@dataclass(frozen=True)
class WeightFormat:
    name: str
    bits: int

    @property
    def quantized(self) -> bool:
        return self.bits <= 8

    @property
    def decoded_bits(self) -> int:
        """Of the integers that the scales multiply."""
        return 4 if self.bits == 4 else 8

    @property
    def group(self) -> int:
        return 32 if self.quantized else 8

    @property
    def dtype(self) -> str:
        return "int32" if self.quantized else f"float{self.bits}"

    @property
    def value_words(self) -> int:
        """Where a quantised block's scales start."""
        return PANEL * self.bits

    @property
    def block(self) -> int:
        return self.value_words + PANEL // 2 if self.quantized else PANEL * self.group

    def shape(self, outputs: int, inputs: int) -> tuple[int, int, int]:
        return -(-outputs // PANEL), -(-inputs // self.group), self.block


FORMATS = {name: WeightFormat(name, int(name[1:])) for name in ("f32", "f16", "q8", "q6", "q5", "q4")}
