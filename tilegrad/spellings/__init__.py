"""PyTorch's spellings, added to the public names as tilegrad is imported.

Each was an error before, so no call changes its meaning, and each gives PyTorch's result. They stay
out of `__all__` and the reference, which teach one spelling.
"""

from . import functions, layers, methods, traps

traps.install()
functions.install()
methods.install()
layers.install()
