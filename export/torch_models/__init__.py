"""Checking any PyTorch module against the contract, and tracing it into one ONNX graph."""
