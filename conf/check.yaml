defaults:
  - shared
  - _self_
  - model: null
  - dataset: demo

data_root: null # by default $LPLD_DATA

hydra:
  help:
    header: "lpld check: count a dataset's images and boxes, draw some, and list every problem."
