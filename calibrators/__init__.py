"""Octavo's numerics: arrays and ONNX graphs in, arrays and ONNX graphs out."""
