"""Builds, runs and times TensorRT plans."""
