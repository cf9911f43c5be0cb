# `auto` is the value in the model's recipe, from conf/model or from the weights file.
defaults:
  - shared
  - running
  - _self_
  - model: r50
  - method: null # lpld_plus for dataset=custom; lpld for other datasets, and whenever lpl is set
  - lpl: paper
  - optimizer: auto
  - scheduler: default
  - augmentation: paper
  - callbacks: none
  - trainer: default
  - logger: wandb
  - dataset: demo

data_root: null # by default $LPLD_DATA
resume: null # the directory of an interrupted run
seed: 0
report: true

data:
  batch_size: auto # per device; 1 in the paper
hpl:
  threshold: auto # 0.7 for Faster R-CNN, as in the paper
ema: # teacher = decay × teacher + (1 − decay) × student
  keep: 0.75 # the decay per epoch
  updates_per_epoch: 1 # the product of their decays is ema.keep
  slowdown: 0 # the decay is raised to the power 1 / (1 + slowdown × epoch)
  every_n_steps: null # update at this interval instead, with ema.keep as the decay of each update
source: # the source model that is trained and cached if weights= is not set
  seed: 0
  steps: auto
  lr: auto
checkpoint:
  every_n_minutes: 5
  every_n_steps: null
  keep: 2
guard: # see docs/runs.md
  enabled: true
  images: 64
  min_hpl_per_image: 0.02
  healthy_share: 0.9
  collapse_share: 0.5
  class_score_share: 0.75

hydra:
  help:
    header: "lpld train: adapt a detector to unlabelled images. With no settings, the demo."
