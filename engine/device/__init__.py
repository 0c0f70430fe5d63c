"""Devices, their names, and the default one. Nothing here starts CUDA until a GPU is used."""

import os
import re
import threading

from ...kernels.target import CHIPS
from ..observers import observers
from .base import Device

DeviceLike = Device | str | None

SIMULATED_GPUS = 2  # of each chip
_SIMULATED = re.compile(r"sim:(\w+)(?::(\d+))?")

_opening = threading.RLock()
_devices: dict[str, Device] = {}
_default: Device | None = None


def _asked() -> str:
    return os.environ.get("TILEGRAD_DEVICE", "").strip()


def _simulated_chip() -> str | None:
    """The chip that "gpu0" and "gpu1" stand for, if `TILEGRAD_DEVICE` names a simulated one."""
    found = _SIMULATED.fullmatch(_asked())
    return found[1] if found else None


def get_device_count(device_type: str) -> int:
    """How many devices there are of the type "gpu", "cpu", or "xpu" for the best that there is."""
    if device_type not in ("gpu", "cuda", "cpu", "xpu"):
        raise ValueError(f"get_device_count: the type must be gpu, cpu or xpu, not {device_type!r}")
    if device_type == "cpu":
        return 1
    if _simulated_chip():
        return SIMULATED_GPUS
    import torch

    gpus = torch.cuda.device_count() if torch.version.hip is None else 0
    return max(gpus, 1) if device_type == "xpu" else gpus


def is_cuda_available() -> bool:
    """Whether there is a GPU."""
    return get_device_count("gpu") > 0


def get_device(device: DeviceLike = None) -> Device:
    """The device with this name, or the default one."""
    if isinstance(device, Device):
        return device
    if device is None:
        return _default or get_default_device()
    if found := _SIMULATED.fullmatch(str(device)):
        return _simulated(found[1], int(found[2] or 0))
    found = re.fullmatch(r"(cpu|gpu|cuda|xpu):?(\d*|x)", str(device))
    if not found:
        raise ValueError(f"unknown device {device!r}: use cpu, gpu0, cuda:0, xpux or sim:sm_90")
    kind, index = found[1], int(found[2].strip("x") or 0)
    if kind == "xpu" and found[2] in ("", "x"):
        return _best_device()
    if kind == "xpu":
        kind = "gpu" if is_cuda_available() else "cpu"
    name = f"{'cpu' if kind == 'cpu' else 'gpu'}{index}"
    if kind != "cpu" and (chip := _simulated_chip()):
        return _simulated(chip, index)
    with _opening:
        if name not in _devices:
            if index >= (count := get_device_count(kind)):
                there = f"{count or 'no'} {name[:3].upper()}{'s' * (count > 1)}"
                raise ValueError(f"there is no device {device}: this machine has {there}")
            _devices[name] = _open(kind, index)
    return _devices[name]


def _simulated(chip: str, index: int) -> Device:
    if chip not in CHIPS:
        raise ValueError(f"cannot simulate {chip}: the chips are {', '.join(CHIPS)}")
    if index >= SIMULATED_GPUS:
        raise ValueError(f"there is no GPU {index}: {SIMULATED_GPUS} are simulated")
    name = f"sim:{chip}:{index}" if index else f"sim:{chip}"
    with _opening:
        if name not in _devices:
            from .sim import driver

            driver.stand_in()  # before torch, which may load the real one
            from .sim.device import SimulatedDevice

            aliases = (f"gpu{index}", f"cuda:{index}") if chip == _simulated_chip() else ()
            _devices[name] = SimulatedDevice(chip, (name, *aliases))
    return _devices[name]


def _open(kind: str, index: int) -> Device:
    # These import torch, which takes a second or two.
    if kind == "cpu":
        from .cpu.device import CpuDevice

        return CpuDevice()
    from .cuda import CudaDevice

    return CudaDevice(index)


def _best_device() -> Device:
    asked = _asked()
    try:
        return get_device("xpu0" if asked in ("", "xpu", "xpux", "xpu:x", "xpu:") else asked)
    except ValueError as error:
        raise ValueError(f"TILEGRAD_DEVICE: {error}") from None


def get_default_device() -> Device:
    """Where new tensors go: what `TILEGRAD_DEVICE` names, or else the first GPU, or the CPU."""
    global _default
    _default = _default or _best_device()
    return _default


def set_default_device(device: DeviceLike = "xpux") -> None:
    """Sets where new tensors go: "cpu", "gpu0" or "cuda:0", or "xpux" for the best there is."""
    global _default
    _default = get_device(device)


def synchronize() -> None:
    """Waits until every device in use has finished its work."""
    if observers.tracer is not None:
        observers.tracer.flush()
    for device in list(_devices.values()):
        device.synchronize()


def get_allocated_memory(device: DeviceLike = None) -> int:
    """The bytes that tensors hold on the device now."""
    return get_device(device).allocated


def get_max_allocated_memory(device: DeviceLike = None) -> int:
    """The most bytes that tensors and workspace have held at once, since the last reset."""
    return get_device(device).peak_allocated


def reset_max_memory_stats(device: DeviceLike = None) -> None:
    """Starts `get_max_allocated_memory` again from what is held now."""
    get_device(device).peak_allocated = get_allocated_memory(device)
