"""Benchmarks of tilegrad beside PyTorch: `python -m bench --help`."""
