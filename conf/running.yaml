# The settings of every command that runs a model.
defaults:
  - weights
  - _self_

keep_classes: null # [a,b], voc, cityscapes or a file: the model's classes that occur in the target
precision: auto # auto, fp32, bf16, fp16
speed: exact # exact, fast
compile: false # torch.compile for the convolutions, on GPUs
gpu_shortcuts: auto # CUDA graphs and fused kernels; auto is false
data:
  short_side: auto
  workers: auto
trainer:
  accelerator: auto # auto, cpu, gpu
  devices: 1
