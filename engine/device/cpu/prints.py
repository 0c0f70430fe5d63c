"""`tl.device_print`, in the format that it has on a GPU."""

from .elementwise import bits, c_string
from .tiles import Writer
from .ttir import Op, Value


def _formatted(value: Value, element: str, signed: bool, in_hex: bool) -> tuple[str, str]:
    """A conversion of printf's, and its argument."""
    kind = value.element
    if kind.startswith("*"):
        return "%#llx", f"(long long){element}"
    if in_hex:
        return f"0x%0{max(bits(kind) // 4, 1)}llx", f"(long long)to_{kind}({element})"
    if not kind.startswith("i"):
        return "%f", f"(double){element}"
    if signed:
        return "%lld", f"(long long){element}"
    return "%llu", f"(long long)to_{kind}({element})"


def device_print(w: Writer, op: Op) -> None:
    """Writes a line for each element of each operand."""
    prefix = op.text("prefix").replace("%", "%%")

    def line(text: str, *arguments: str) -> None:
        listed = ", ".join(("id[0], id[1], id[2]", *arguments))
        w.line(f'dprintf(1, "pid (%u, %u, %u)" {c_string(text)} "\\n", {listed});')

    if not op.operands:
        line(prefix)
    for number, value in enumerate(op.operands):
        signed, in_hex = bool(op.integers("isSigned")[number]), op.attribute("hex") == "true"
        places = ", ".join(f"%{len(str(n))}u" for n in value.shape)
        label = f"(operand {number}) " * (len(op.operands) > 1)
        with w.loops(value.shape, independent=False) as index:
            conversion, argument = _formatted(value, w.element(value, index), signed, in_hex)
            line(
                f" idx ({places}){prefix}{label}{conversion}",
                *(f"(int){i}" for i in index),
                argument,
            )
