"""cl.export_onnx and cl.load_onnx."""
