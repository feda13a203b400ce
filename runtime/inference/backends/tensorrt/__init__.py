"""The TensorRT back end. Start at `backend`."""
