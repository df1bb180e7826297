"""cl.to_tensorrt."""
