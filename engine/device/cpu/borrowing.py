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


def _last_reader(load: Op, readers: set[Op]) -> Op | None:
    """Or None, unless all are in the load's block and nothing is written before that one."""
    ops = load.block.ops
    if not (readers and readers <= set(ops)):
        return None
    last = max(map(ops.index, readers))
    between = (x for op in ops[ops.index(load) : last] for x in (op, *ops_in(op)))
    return None if any(x.name.startswith(_WRITING) for x in between) else ops[last]


def last_of_rows(load: Op, runs: Runs) -> Op | None:
    """For a tile whose runs are its rows: its last reader, if all can read it so."""
    last = _last_reader(load, _readers(load) or set())
    if not last or last.name != "tt.store":
        return last
    pointers = last.operands[0]
    return last if runs.longest(pointers) == (len(pointers.shape) - 1, pointers.shape[-1]) else None


def is_only_multiplied(load: Op) -> bool:
    """Whether a matrix is only a factor of dots, which take any runs along either axis."""
    (tile,) = load.results
    forms = [tile, *(op.results[0] for op in tile.users if op.name == "tt.trans")]
    dots = {op for x in forms for op in x.users if x is not tile or op.name != "tt.trans"}
    factor = all(op.name == "tt.dot" and op.operands[2] not in forms for op in dots)
    return len(tile.shape) == 2 and factor and bool(_last_reader(load, dots))
