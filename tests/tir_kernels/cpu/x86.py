"""Runs the x86-64 variants that this CPU lacks. qemu-user has neither AVX-512 nor AVX-VNNI.

A variant's optimised IR is compiled for AVX2, with each of its intrinsics written out as Intel's manual defines it.
"""

import re

from gorgon.support.host import architecture_isas, runnable_isas

EMULATED = ("avx512_vnni", "avx_vnni", "avx512")
VARIANTS = architecture_isas("x86_64") if "avx2" in runnable_isas() else ()

_DECLARATION = re.compile(r"^declare <(\d+) x (\w+)> @llvm\.x86\.avx512\.(\w+)([\w.]*)\((.*?)\).*$", re.M)
# TVM calls it with a full mask.
_WIDEN_HALVES = """
define internal <16 x float> @emulated.mask.vcvtph2ps.512(<16 x i16> %a, <16 x float>, i16, i32) TARGET {
%halves = bitcast <16 x i16> %a to <16 x half>
%floats = fpext <16 x half> %halves to <16 x float>
ret <16 x float> %floats
}"""
# It works within runs of 16 bytes, so two of AVX2's make one.
_SHUFFLE_BYTES = """
declare <32 x i8> @llvm.x86.avx2.pshuf.b(<32 x i8>, <32 x i8>)
define internal <64 x i8> @emulated.pshuf.b.512(<64 x i8> %a, <64 x i8> %b) TARGET {
%a0 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %a, i64 0)
%a1 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %a, i64 32)
%b0 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %b, i64 0)
%b1 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %b, i64 32)
%low = call <32 x i8> @llvm.x86.avx2.pshuf.b(<32 x i8> %a0, <32 x i8> %b0)
%high = call <32 x i8> @llvm.x86.avx2.pshuf.b(<32 x i8> %a1, <32 x i8> %b1)
%half = call <64 x i8> @llvm.vector.insert.v64i8.v32i8(<64 x i8> poison, <32 x i8> %low, i64 0)
%whole = call <64 x i8> @llvm.vector.insert.v64i8.v32i8(<64 x i8> %half, <32 x i8> %high, i64 32)
ret <64 x i8> %whole
}"""


def for_avx2(source):
    source = _DECLARATION.sub(_definition, source).replace("@llvm.x86.avx512.", "@emulated.")
    source = source.replace(") TARGET {", ') "target-cpu"="x86-64-v3" {')
    return re.sub(r"\+avx(512)?vnni", "+avx2", source).replace("x86-64-v4", "x86-64-v3")


def _definition(declaration):
    lanes, element, name, suffix, operands = declaration.groups()
    if "vcvtph2ps" in suffix:
        return _WIDEN_HALVES
    if name == "pshuf":
        return _SHUFFLE_BYTES
    lanes = int(lanes)
    *accumulator, first, second = operands.split(", ")
    terms = int(first[1:].split()[0]) // lanes  # products in each lane of the result
    wide = f"<{lanes * terms} x i32>"
    sums = f"<{lanes} x i32>"
    result = f"<{lanes} x {element}>"
    lines = [
        f"%wide_a = {'sext' if name == 'pmaddw' else 'zext'} {first} %a to {wide}",
        f"%wide_b = sext {second} %b to {wide}",
        f"%products = mul {wide} %wide_a, %wide_b",
    ]
    total = "%start" if accumulator else "zeroinitializer"
    for term in range(terms):
        order = ", ".join(f"i32 {lane * terms + term}" for lane in range(lanes))
        lines.append(f"%term{term} = shufflevector {wide} %products, {wide} poison, {sums} <{order}>")
        lines.append(f"%sum{term} = add {sums} {total}, %term{term}")
        total = f"%sum{term}"
    if name == "pmaddubs":
        for limit, value in (("smin", 32767), ("smax", -32768)):
            lines.append(
                f"%{limit} = call {sums} @llvm.{limit}.v{lanes}i32({sums} {total}, {sums} splat (i32 {value}))"
            )
            total = f"%{limit}"
        lines.append(f"%saturated = trunc {sums} {total} to {result}")
        total = "%saturated"
    parameters = ", ".join([*(f"{each} %start" for each in accumulator), f"{first} %a", f"{second} %b"])
    head = f"define internal {result} @emulated.{name}{suffix}({parameters}) TARGET {{"
    return "\n".join([head, *lines, f"ret {result} {total}", "}"])
