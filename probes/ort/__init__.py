"""The ONNX Runtime family."""
