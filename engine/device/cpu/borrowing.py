"""Finds the loads whose tiles can be read where they lie in memory, with no copy.

That holds if the program writes nothing until the tile's last reader. That reader may be a store,
which looks for an overlap as it runs.
"""

from .elementwise import is_costly
from .flow import ops_in
from .runs import Runs
from .ttir import Op

# These are done with their operands where they stand.
_EAGER = frozenset({"tt.load", "tt.store", "tt.reduce", "scf.yield"})
# These are computed wherever they are read, and read along rows.
_LAZY = ("arith.", "math.", "tt.broadcast", "tt.bitcast", "tt.clampf", "tt.fp_to_fp")
_WRITING = ("tt.store", "tt.atomic", "tt.call")


def _readers(load: Op) -> set[Op] | None:
    """The ops whose C reads the tile, or None if one is of another kind."""
    seen, pending = set(), list(load.results[0].users)
    while pending:
        if (op := pending.pop()) in seen:
            continue
        seen.add(op)
        if op.name not in _EAGER and not is_costly(op):
            if not op.name.startswith(_LAZY):
                return None
            pending += op.results[0].users
    return seen


def can_borrow(load: Op, runs: Runs) -> bool:
    readers, ops = _readers(load), load.block.ops
    if not (readers and readers <= set(ops)):
        return False
    last = max(map(ops.index, readers))
    between = (x for op in ops[ops.index(load) : last] for x in (op, *ops_in(op)))
    if any(x.name.startswith(_WRITING) for x in between):
        return False
    if ops[last].name != "tt.store":
        return True
    pointers = ops[last].operands[0]
    return runs.longest(pointers) == (len(pointers.shape) - 1, pointers.shape[-1])
