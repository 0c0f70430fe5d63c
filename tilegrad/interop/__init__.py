"""Other libraries' models and kernels."""
