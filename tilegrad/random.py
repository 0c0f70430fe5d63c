"""Random numbers from the global stream, which also initialises layers and seeds samplers."""

from .engine.exports import publish as _publish
from .engine.ops.random import RNG as RNG
from .engine.ops.random import global_rng as _stream

seed = _stream.seed
normal = _stream.normal
uniform = _stream.uniform
randint = _stream.randint
multinomial = _stream.multinomial
permutation = _stream.permutation
shuffle = _stream.shuffle
get_state = _stream.get_state
set_state = _stream.set_state

_publish(globals())
