"""C expressions for TTIR's elementwise ops.

Every float narrower than 32 bits is held in a `float`, and every integer narrower than 32 bits in
an `int32_t`, so that all lanes of a vector are equally wide. Results are narrowed after each op.
"""

import struct

import ml_dtypes
import numpy as np

from . import libdevice
from .ttir import Op


class LoweringError(NotImplementedError):
    """A kernel uses something that the CPU device cannot run."""


def unsupported(what: str, op: Op | None = None) -> LoweringError:
    where = f" (at {op.source})" if op and op.source else ""
    return LoweringError(f"the CPU device cannot lower {what}{where}")


_FLOATS = {
    "f8E4M3FN": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}
_HELD_AS = dict.fromkeys(_FLOATS, "float") | {"f64": "double", "i64": "int64_t"}
_HELD_AS |= dict.fromkeys(("i1", "i8", "i16", "i32"), "int32_t")

# What users know the ops by that have no lowering.
_KNOWN_AS = {
    "tt.elementwise_inline_asm": "inline assembly",
    "tt.dot_scaled": "tl.dot_scaled",
    "tt.make_tensor_descriptor": "a tensor descriptor that was compiled for TMA",
}


def c_string(text: str) -> str:
    plain = (
        chr(x) if 32 <= x < 127 and chr(x) not in '"\\?' else f"\\{x:03o}" for x in text.encode()
    )
    return f'"{"".join(plain)}"'


def c_type(element: str) -> str:
    if element.startswith("*"):
        return "pointer"
    if element.startswith("!tt.tensordesc"):
        raise unsupported(_KNOWN_AS["tt.make_tensor_descriptor"])
    if element not in _HELD_AS:
        raise unsupported(f"the type {element}")
    return _HELD_AS[element]


def bits(element: str) -> int:
    return 64 if element.startswith("*") else int(element.lstrip("bfi").partition("E")[0])


def size_of(element: str) -> int:
    return max(1, bits(element) // 8)


def narrow(element: str, expression: str) -> str:
    """Rounds or wraps a result to its type."""
    if element in _FLOATS and bits(element) < 32:
        return f"from_{element}(to_{element}({expression}))"
    if element in ("i8", "i16"):
        return f"(int{bits(element)}_t)({expression})"
    return f"({expression}) & 1" if element == "i1" else expression


def literal(element: str, text: str) -> str:
    """An MLIR constant in C."""
    if element.startswith("i"):
        number = {"true": "1", "false": "0"}.get(text, text)
        return f"(int64_t){int(number) % 2**64}ull" if element == "i64" else f"(int32_t){number}"
    dtype = _FLOATS[element]
    if text.startswith("0x"):
        value = float(np.array(int(text, 16), f"u{dtype.itemsize}").view(dtype))
    else:
        value = float(dtype.type(float(text)))
    if element == "f64":
        return f"from_f64({struct.unpack('Q', struct.pack('d', value))[0]:#x}ull)"
    return f"from_f32({struct.unpack('I', struct.pack('f', value))[0]:#x}u)"


# {0}, {1} and {2} are the operands, {u0} and {u1} the same as unsigned numbers, {s0} the first as a
# signed one, {bits} their width, {held} the width that holds them, and {f} libm's suffix.
_TEMPLATES = {
    **dict.fromkeys(("arith.addi", "arith.addf"), "{0} + {1}"),
    **dict.fromkeys(("arith.subi", "arith.subf"), "{0} - {1}"),
    **dict.fromkeys(("arith.muli", "arith.mulf"), "{0} * {1}"),
    **dict.fromkeys(("arith.divf", "tt.precise_divf"), "{0} / {1}"),
    **dict.fromkeys(("arith.extf", "arith.truncf", "arith.trunci"), "{0}"),
    **dict.fromkeys(("arith.extsi", "arith.sitofp"), "{s0}"),
    **dict.fromkeys(("arith.extui", "arith.uitofp"), "{u0}"),
    "arith.negf": "-{0}",
    "arith.remf": "fmod{f}({0}, {1})",
    "arith.divsi": "divide{held}({0}, {1})",
    "arith.remsi": "{0} - divide{held}({0}, {1}) * {1}",
    "arith.divui": "{1} ? {u0} / {u1} : 0",
    "arith.remui": "{1} ? {u0} % {u1} : 0",
    "arith.andi": "{0} & {1}",
    "arith.ori": "{0} | {1}",
    "arith.xori": "{0} ^ {1}",
    "arith.shli": "{u1} < {bits} ? {u0} << {1} : 0",
    "arith.shrui": "{u1} < {bits} ? {u0} >> {1} : 0",
    "arith.shrsi": "{0} >> ({u1} < {bits} ? {1} : {bits} - 1)",
    "arith.maxsi": "{0} > {1} ? {0} : {1}",
    "arith.minsi": "{0} < {1} ? {0} : {1}",
    "arith.maxui": "{u0} > {u1} ? {0} : {1}",
    "arith.minui": "{u0} < {u1} ? {0} : {1}",
    "arith.maximumf": "pick{f}(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "arith.minimumf": "pick{f}(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "arith.maxnumf": "pick{f}(({0} > {1}) | ({1} != {1}), {0}, {1})",
    "arith.minnumf": "pick{f}(({0} < {1}) | ({1} != {1}), {0}, {1})",
    "arith.select": "{0} ? {1} : {2}",
    "math.absi": "{0} < 0 ? -{0} : {0}",
    "math.absf": "fabs{f}({0})",
    "math.fma": "fma{f}({0}, {1}, {2})",
    "tt.precise_sqrt": "sqrt{f}({0})",
    "tt.mulhiui": "multiply_high{held}({0}, {1})",
    "tt.int_to_ptr": "(pointer){0}",
    "tt.ptr_to_int": "(int64_t){0}",
}

_INTEGER_PREDICATES = ["{0} == {1}", "{0} != {1}"]
_INTEGER_PREDICATES += [f"{{0}} {sign} {{1}}" for sign in ("<", "<=", ">", ">=")]
_INTEGER_PREDICATES += [f"{{u0}} {sign} {{u1}}" for sign in ("<", "<=", ">", ">=")]
_ORDERED = ["0", *(f"{{0}} {sign} {{1}}" for sign in ("==", ">", ">=", "<", "<="))]
_ORDERED += ["({0} < {1}) | ({0} > {1})", "({0} == {0}) & ({1} == {1})"]
# Each unordered predicate denies an ordered one.
_FLOAT_PREDICATES = _ORDERED + [f"!({_ORDERED[i]})" for i in (6, 5, 4, 3, 2, 1, 7, 0)]

_DIVISIONS = ("divsi", "remsi", "divui", "remui", "divf", "sqrt")


def is_division(op: Op) -> bool:
    """Whether an op runs on the divider, as square roots do too."""
    return op.name.endswith(_DIVISIONS)


def is_costly(op: Op) -> bool:
    """Whether a tile should be computed once and kept, not again wherever it is read."""
    if op.name.startswith("math."):
        return not op.name.startswith(("math.abs", "math.fma"))
    return is_division(op) or op.name.endswith(("remf", "extern_elementwise"))


def _function(op: Op, result: str) -> str:
    symbol = op.attribute("symbol").removeprefix("__nv_")
    single = bool(symbol) and "f32" in (result, op.operands[0].element)
    name = symbol or op.name.removeprefix("math.")
    found = libdevice.template(name, len(op.operands), single, c_type(result))
    if found is None:
        raise unsupported(f"libdevice's {symbol}" if symbol else f"the function {op.name}", op)
    return found


def _float_conversion(op: Op, result: str) -> str:
    """A GPU saturates what it converts to 8 bits, infinities too."""
    value = "{0}"
    if bits(result) == 8:
        largest = float(ml_dtypes.finfo(_FLOATS[result]).max)
        value = f"({{0}} > {largest} ? {largest} : {{0}} < -{largest} ? -{largest} : {{0}})"
    if op.attribute("rounding") != "0":
        return value
    nearest = f"to_{result}({value})"  # and one step back, if that is further from zero
    return f"from_{result}({nearest} - (fabs(from_{result}({nearest})) > fabs({value})))"


def _unknown(op: Op) -> LoweringError:
    return unsupported(_KNOWN_AS.get(op.name, f"the TTIR op {op.name}"), op)


def _template(op: Op, source: str, result: str) -> str:
    match op.name:
        case "arith.cmpi":
            return _INTEGER_PREDICATES[op.integer("predicate")]
        case "arith.cmpf":
            return _FLOAT_PREDICATES[op.integer("predicate")]
        case "tt.addptr":
            return f"{{0}} + (int64_t){{1}} * {size_of(source[1:])}"
        case "tt.bitcast" | "arith.bitcast":
            return "{0}" if source.startswith("*") else f"from_{result}(to_{source}({{0}}))"
        case "arith.fptosi" | "arith.fptoui":
            unsigned = op.name == "arith.fptoui" and bits(result) >= 32
            return f"truncate{'_u' * unsigned}{max(bits(result), 32)}({{0}})"
        case "tt.fp_to_fp":
            return _float_conversion(op, result)
        case "tt.clampf":
            clamped = "fmin{f}(fmax{f}({0}, {1}), {2})"
            return (
                clamped
                if op.attribute("propagateNan") == "0"
                else f"{{0}} != {{0}} ? {{0}} : {clamped}"
            )
        case name if name in _TEMPLATES:
            return _TEMPLATES[name]
        case name if name.startswith("math.") or name == "tt.extern_elementwise":
            return _function(op, result)
    raise _unknown(op)


def check_supported(op: Op) -> None:
    """Raises `LoweringError` unless `op` is an elementwise op with an expression here."""
    if not op.operands or len(op.results) != 1:
        raise _unknown(op)
    _template(op, op.operands[0].element, op.results[0].element)


def expression(op: Op, operands: list[str]) -> str:
    """One element of the result, from C variables that hold the operands' elements."""
    source, result = op.operands[0].element, op.results[0].element
    width = bits(source)
    unsigned = [f"(uint{max(width, 32)}_t)(uint{max(width, 8)}_t){x}" for x in operands]
    text = _template(op, source, result).format(
        *operands,
        u0=unsigned[0],
        u1=unsigned[-1],
        s0=f"-{operands[0]}" if source == "i1" else operands[0],
        bits=width,
        held=max(width, 32),
        f="" if source == "f64" else "f",
    )
    exact = op.name in ("arith.select", "arith.cmpi", "arith.cmpf")
    return text if exact else narrow(result, text)
