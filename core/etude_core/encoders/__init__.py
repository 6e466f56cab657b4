"""Frozen DINOv2 and MiniLM, run by ONNX Runtime."""
