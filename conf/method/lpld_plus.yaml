# @package _global_
# LPLD with this project's additions. docs/method.md describes each, and how to disable it.
method:
  name: lpld_plus
  terms:
    distillation: 0 # the soft labels cover the LPL
    soft_labels: 1.0
  append_hpl: true
  align: true
  prototypes: true
  vary_geometry: true
  scale_range: auto # [0.8, 1.25] for Faster R-CNN
  erase: false
  soft_labels: {top_count: 32, other_count: 32}
  alignment: {max_stride: auto, image_count: 48, min_confidence_ratio: 0.9}
  prototype:
    grid_size: 3
    max_images: 512
    min_examples: 3
    max_examples: 100
    min_agreement: 0.75
    logit_std: 7.5
    initial_weight: 0.5
    half_life: 3
ema:
  keep: 0.25
  updates_per_epoch: 16
  slowdown: 1
