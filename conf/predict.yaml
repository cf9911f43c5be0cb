defaults:
  - shared
  - running
  - _self_

images: null # an image, or a directory of them at any depth
min_score: 0.05 # the lowest score in predictions.json
draw: true
draw_min_score: 0.5
format: null # coco, yolo or voc: also write the detections as a dataset, in OUT/dataset
label_min_score: 0.5 # the lowest score in that dataset; min_score applies too

hydra:
  help:
    header: "lpld predict: detect objects in images=PATH with weights=FILE."
