"""Triton kernels, one family a file, each above its planner. Nothing here touches a device."""
