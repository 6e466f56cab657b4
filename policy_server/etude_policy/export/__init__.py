"""Export of a policy as one ONNX graph."""
