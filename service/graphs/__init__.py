"""Model formats in, checked float ONNX out."""
