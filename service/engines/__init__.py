"""Builds TensorRT plans."""
