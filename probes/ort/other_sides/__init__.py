"""Sides that do not run ONNX Runtime: `accepted`, `outputs=` and `torch=`."""
