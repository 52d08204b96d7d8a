"""The flatbuffer encoding that .tflite and .circle files share."""
