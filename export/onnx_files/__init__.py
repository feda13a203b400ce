"""Reading an ONNX file, matching it to a rig, and converting it into the one graph we export."""
