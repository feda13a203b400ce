"""Running any PyTorch module as a model, and tracing it into one ONNX graph."""
