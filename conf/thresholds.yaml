defaults:
  - shared
  - running
  - _self_
  - model: null
  - lpl: paper
  - dataset: demo

data_root: null # by default $LPLD_DATA
max_images: 200 # evenly spaced over the target's training split
hpl:
  threshold: auto # the value in the model's recipe
grid: # every combination is mined
  tau_iou: [0.2, 0.3, 0.4, 0.5]
  tau_bg: [0.9, 0.95, 0.99, 0.999]
  tau_lc: [0.3, 0.5, 0.7, 0.9]

hydra:
  help:
    header: "lpld thresholds: what weights=FILE would mine on a dataset's target, over a grid of thresholds."
