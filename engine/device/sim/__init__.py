"""A simulated GPU: the CUDA device on stand-ins for the driver and for `torch.cuda`."""
