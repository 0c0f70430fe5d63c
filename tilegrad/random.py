"""Random numbers from the global stream, which also initialises layers and seeds samplers."""

from .engine.ops.random import RNG, global_rng

__all__ = [
    "RNG",
    "get_state",
    "multinomial",
    "normal",
    "permutation",
    "randint",
    "seed",
    "set_state",
    "shuffle",
    "uniform",
]

seed = global_rng.seed
normal = global_rng.normal
uniform = global_rng.uniform
randint = global_rng.randint
multinomial = global_rng.multinomial
permutation = global_rng.permutation
shuffle = global_rng.shuffle
get_state = global_rng.get_state
set_state = global_rng.set_state
