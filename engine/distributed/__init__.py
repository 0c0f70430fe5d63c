"""Training across processes. torch.distributed moves the bytes, and is imported on first use."""
