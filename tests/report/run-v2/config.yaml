out: /data/run
dataset:
  name: demo
  source: null
  target: null
  source_labels: null
  target_labels: null
  source_splits: null
  target_splits: null
  class_map: {}
  fog: '0.02'
  groups: object
  split: official
  time_of_day: daytime
data_root: null
weights: null
weights_config: null
classes: null
data:
  batch_size: 1
  short_side: 128
  workers: auto
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  max_epochs: 7
  max_steps: null
  limit_train_batches: null
  check_val_every_n_epoch: 1
  log_every_n_steps: 20
  deterministic: false
  enable_progress_bar: true
precision: auto
speed: exact
compile: false
gpu_shortcuts: auto
model:
  name: demo
  pixels:
    short_side: 128
    max_side: 256
    resize: pillow
    bgr: false
    mean:
    - 123.675
    - 116.28
    - 103.53
    std:
    - 58.395
    - 57.12
    - 57.375
    pad_to: 1
  trunk:
    name: resnet18
    imagenet: resnet18.tv_in1k
    last_stage: 3
    frozen_stages: 2
    stride_in_1x1: false
    norm_eps: 1.0e-05
  pyramid: null
  rpn:
    anchor_sizes:
    - - 14.0
      - 26.0
      - 48.0
    anchor_ratios:
    - 0.5
    - 1.0
    - 2.0
    anchor_offset: 0.0
    whole_pixel_anchors: false
    convs: 1
    box_weights:
    - 1.0
    - 1.0
    - 1.0
    - 1.0
    background_iou: 0.3
    foreground_iou: 0.7
    samples: 256
    positive_share: 0.5
    smooth_l1_beta: 0.0
    nms_iou: 0.7
    min_size: 0.0
    train_pre_nms: 600
    train_post_nms: 150
    test_pre_nms: 600
    test_post_nms: 100
  head:
    kind: fc
    pool_size: 4
    sampling_ratio: 2
    aligned: true
    res5_stride: 1
    convs: 0
    fcs: 2
    width: 256
    box_weights:
    - 10.0
    - 10.0
    - 5.0
    - 5.0
    foreground_iou: 0.5
    samples: 96
    positive_share: 0.25
    smooth_l1_beta: 0.0
    min_score: 0.05
    nms_iou: 0.5
    max_detections: 100
method:
  name: lpld
  terms:
    distillation: 0.1
  align: false
  prototypes: false
  vary_geometry: false
  erase: true
lpl:
  tau_iou: 0.4
  tau_bg: 0.99
  tau_lc: 0.9
hpl:
  threshold: 0.7
ema:
  keep: 0.75
  every_n_steps: null
  updates_per_epoch: 1
  slowdown: 0.0
optimizer:
  lr: 0.001
  clip: 10.0
  momentum: 0.9
  weight_decay: 0.0001
source:
  seed: 0
  steps: auto
  lr: auto
logger:
  wandb: false
  project: null
  group: null
  name: null
  images: false
checkpoint:
  every_n_steps: null
  every_n_minutes: 5.0
  keep: 2
guard:
  enabled: true
  images: 64
  min_hpl_per_image: 0.02
  healthy_share: 0.9
  collapse_share: 0.5
seed: 0
report: true
resume: null
