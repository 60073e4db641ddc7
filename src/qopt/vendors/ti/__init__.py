"""Texas Instruments: the compile options, script and quantization prototxt of TIDL."""
