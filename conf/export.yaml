defaults:
  - shared
  - weights
  - _self_

format: null # detectron2, torchvision, transformers, ultralytics, onnx

hydra:
  help:
    header: "lpld export: write weights=FILE for its original library or for ONNX."
