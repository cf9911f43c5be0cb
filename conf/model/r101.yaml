defaults:
  - r50
  - _self_

name: r101
backbone: {name: resnet101, imagenet: resnet101.tv_in1k}
