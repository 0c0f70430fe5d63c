"""Tracing, which fuses a function's ops and replays them with one launch, and saved graphs."""

from .engine.jit.export.saved import Graph, load_graph
from .engine.jit.trace import trace
from .engine.jit.traced import exclude_from_trace
from .engine.jit.tracer import TraceError

__all__ = ["Graph", "TraceError", "exclude_from_trace", "load_graph", "trace"]
