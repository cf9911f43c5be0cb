defaults:
  - shared
  - running
  - _self_
  - model: null
  - dataset: demo

data_root: null # by default $LPLD_DATA
predictions: null # a predictions.json to score, in place of weights=

hydra:
  help:
    header: "lpld evaluate: score weights=FILE or predictions=FILE on a dataset's target."
