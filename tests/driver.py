"""Loads the stand-in driver before torch, which would load NVIDIA's wherever that is installed."""

import os
import subprocess
import sys

from tilegrad.engine.device.sim import driver

# In another process, since a library cannot be unloaded.
_PROBE = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0 < count.value
"""


def simulate_unless_there_is_a_gpu():
    asked = os.environ.get("TILEGRAD_DEVICE", "").strip().startswith("sim:")
    if asked or subprocess.run([sys.executable, "-c", _PROBE], capture_output=True).returncode:
        driver.stand_in()
