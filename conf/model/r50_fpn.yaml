# torchvision's fasterrcnn_resnet50_fpn with all of its defaults, so that it exports to that model.
defaults:
  - r50
  - _self_

name: r50_fpn
pixels: {short_side: 800, resize: tensor, pad_to: 32}
backbone: {last_stage: 5}
pyramid: {first_stage: 2}
rpn:
  anchor_sizes: [[32], [64], [128], [256], [512]]
  whole_pixel_anchors: true
  smooth_l1_beta: 0.1111111111111111
  min_size: 0.001
  train_pre_nms: 2000
  test_pre_nms: 1000
  test_post_nms: 1000
head: {kind: fc, sampling_ratio: 2, aligned: false, smooth_l1_beta: 0.1111111111111111}
