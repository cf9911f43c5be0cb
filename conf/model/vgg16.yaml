# conv5_3 at stride 16, with fc6 and fc7 as the box head.
defaults:
  - r50
  - _self_

name: vgg16
backbone: {name: vgg16, imagenet: vgg16.tv_in1k}
head: {kind: fc, width: 4096}
