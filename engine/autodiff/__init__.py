"""Reverse-mode differentiation: the tape, and the ways to use it."""
