"""`triton_cpu`, under which code that was written for a GPU runs with none."""

from contextlib import AbstractContextManager, nullcontext


def triton_cpu(arch: str = "sm_90") -> AbstractContextManager[None]:
    """Runs `kernel[grid](...)` on the CPU, which answers to torch and Triton as one GPU of `arch`.

        with triton_cpu(), checked():
            x = torch.randn(1000, device="cuda")
            double[(1,)](x, x.numel(), BLOCK=1024)

    Kernels take torch tensors as they are, and write in place. Any time is the CPU's.
    `device="cuda"` works in the thread that enters, and in its backward passes.
    """
    from ..interop.kernels import standing_in  # it imports torch

    return standing_in(arch)


def cpu_unless_gpu() -> AbstractContextManager[None]:
    """`triton_cpu`, unless Triton's kernels have somewhere to run already."""
    from ..interop.kernels import have_a_device

    return nullcontext() if have_a_device() else triton_cpu()
