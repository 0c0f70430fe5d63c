"""Random numbers from the global stream, which also initialises layers."""

from .engine.ops.random import RNG, global_rng

__all__ = ["RNG", "normal", "seed", "uniform"]

seed = global_rng.seed
normal = global_rng.normal
uniform = global_rng.uniform
