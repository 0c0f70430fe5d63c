"""The CPU device: it runs the GPU kernels by lowering their TTIR to C."""
