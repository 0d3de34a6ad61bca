"""Reading checkpoints: safetensors, PyTorch, ONNX, .npz and .npy, whole or in shards."""
