# @package _global_
# The paper's benchmark with its ResNet-50 and its hyperparameters.
defaults:
  - override /dataset: voc2clipart
  - override /model: r50
  - override /method: lpld
