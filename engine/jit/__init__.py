"""Tracing: ops are deferred, compiled together, and replayed."""
