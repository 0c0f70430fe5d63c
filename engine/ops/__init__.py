"""The ops, one family a file: each op with its gradient rule and its public function.

The names here are those that `Tensor`'s methods, and the earlier families' rules, reach late.
"""

from . import pointwise
from .copies import as_tensor, assign, astype, copy
from .creation import full, zeros_like
from .exchange import dlpack_device, to_dlpack
from .hooks import register_hook
from .indexing import get_item, set_item
from .matmul import matmul
from .reduce import max, mean, min, prod, sum, sum_to, var
from .views import alias, flatten, reshape, swapaxes, transpose
