"""Saved graphs and ONNX, from the ops that the recorder has noted."""
