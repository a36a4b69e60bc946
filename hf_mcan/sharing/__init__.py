"""The Hub, ONNX and the web page."""
