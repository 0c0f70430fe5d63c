"""Reads from the compiler's output what a kernel would waste on a GPU."""

import re
import subprocess

import triton


def _numbers(text):
    return [int(n) for n in re.findall(r"\d+", text)]


def _layouts(ttgir):
    return dict(re.findall(r"^(#\w+) = (#ttg\..*)$", ttgir, re.MULTILINE))


def repeated_dots(binary):
    """The dots whose warps together cover more than the result, as (result, covered)."""
    ttgir, found = binary.ttgir(), set()
    dots = re.findall(r"(?:tt\.dot|warp_group_dot) .*-> tensor<([\dx]+)x\w+, (#mma\d*)>", ttgir)
    for shape, name in dots:
        warps, instruction = (
            _numbers(re.search(rf"{field} = \[(.*?)\]", _layouts(ttgir)[name])[1])
            for field in ("warpsPerCTA", "instrShape")
        )
        covered = tuple(a * b for a, b in zip(warps, instruction, strict=False))
        if any(a > b for a, b in zip(covered, _numbers(shape), strict=True)):
            found.add((tuple(_numbers(shape)), covered))
    return found


def divisions(binary):
    """The integer divisions by a value that is known only at run time."""
    return re.findall(r"\b(?:div|rem)\.[su]\d+\s+%\w+, [^,]+, %\w+", binary.ptx())


def sum_orders(binary):
    """How the threads share the terms of each sum across a tile. Two terms have one order."""
    ttgir, found = binary.ttgir(), []
    pattern = r'"tt\.reduce".*?axis = (\d+).*?\}\) : \(tensor<([\dx]+)xf32, (.*?)>\) ->'
    for axis, shape, layout in re.findall(pattern, ttgir, re.DOTALL):
        if _numbers(shape)[int(axis)] > 2:
            spelt = re.sub(r"#\w+\b(?!\.)", lambda name: _layouts(ttgir)[name[0]], layout)
            found.append((axis, shape, spelt))
    return found


def ptxas_warnings(binary, folder):
    """Its C75xx, which say that it made each `wgmma` wait for the one before."""
    if "wgmma" not in binary.ptx():
        return []
    (source := folder / "kernel.ptx").write_text(binary.ptx())
    command = [triton.knobs.nvidia.ptxas.path, "-v", "--fmad=false", "--gpu-name=sm_90a"]
    command += [source, "-o", folder / "kernel.cubin"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return re.findall(r"C75\d\d", log)
