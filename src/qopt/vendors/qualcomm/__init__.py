"""Qualcomm: its HTP compiler and emulator, through the public API of onnxruntime-qnn."""
