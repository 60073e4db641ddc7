base: ["base/base.yaml"]
network:
  network_name: "model"
paths:
  network_path: ["model.onnx"]
  alls_script: null
parser:
  nodes: [["input"], ["dense"]]
  normalization_params:
    normalize_in_net: true
preprocessing:
  network_type: "classification"
  meta_arch: "regnet_detection"
evaluation:
  dataset_name: "imagenet"
