"""The quantized graph: scales and zero points, the layers of a chip, and the QDQ form."""
