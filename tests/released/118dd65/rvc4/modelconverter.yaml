name: "model"
input_model: "model.onnx"
onnx_simplification: false
onnx_optimizations: false
inputs:
  - name: "input"
    shape: [1, 3, 8, 8]
    layout: "NCHW"
    data_type: "float32"
    encoding: "RGB"
    calibration:
      path: "calibration/0_input"
outputs:
  - name: "scores"
rvc4:
  quantization_mode: "CUSTOM"
  snpe_dlc_quant_args: ["--bias_bitwidth", "32"]
  encodings: "overrides.json"
  strict_quantization_overrides: true
  normalize_io_encodings: false
