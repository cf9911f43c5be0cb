# The model's optimizer: SGD for Faster R-CNN, as in the paper.
_target_: auto
lr: auto # 0.001 in the paper
momentum: auto # 0.9; AdamW's beta1
weight_decay: auto # 0.0001
clip: auto # the maximum gradient norm; null, as in the paper, disables clipping
