# The paper's ResNet-50 C4. lpld/config/architecture.py has every field and its default.
name: r50
pixels: {short_side: 600, max_side: 1333}
backbone: {name: resnet50, imagenet: resnet50.tv_in1k, frozen_stages: 2}
rpn:
  anchor_sizes: [[128, 256, 512]]
  test_post_nms: 300
# timm's ResNet strides in its 3 × 3 convolutions, so res5 runs unstrided on 7 × 7 bins.
head: {kind: res5, pool_size: 7, samples: 512}
supervised: {steps: 70000, optimizer: sgd, lr: 0.001}
adaptation: {epochs: 10, lr: 0.001, clip: null}
