"""The passes, each a function from a graph to a graph."""

from dataclasses import replace

from ..arena import Lifetimes
from ..graph import Graph
from .casts import fuse_casts
from .chains import fuse_chains
from .common_subexpressions import eliminate_common_subexpressions
from .dead_code import eliminate_dead_code
from .epilogues import fuse_epilogues
from .expand import expand
from .prologues import fuse_prologues
from .rewrites import rewrite


def optimized(graph: Graph, opt_level: int) -> Graph:
    """Turns a graph of ops into one of launches. Level 0 changes no bit of any result."""
    lives = Lifetimes([x.reads | x.writes for x in graph.nodes], graph.temporaries())
    graph = replace(graph, eager_bytes=lives.peak())
    graph = eliminate_common_subexpressions(eliminate_dead_code(graph))
    if opt_level:
        graph = replace(rewrite(graph), exact=False)
    graph = eliminate_dead_code(fuse_casts(graph))
    graph = fuse_prologues(fuse_chains(eliminate_dead_code(expand(graph))))
    return fuse_epilogues(fuse_chains(eliminate_dead_code(graph)))
