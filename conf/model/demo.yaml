# For the demo's small scenes: half of a ResNet-18, at stride 8.
name: demo
pixels: {short_side: 128, max_side: 256}
backbone: {name: resnet18, imagenet: resnet18.tv_in1k, last_stage: 3, frozen_stages: 2}
rpn:
  anchor_sizes: [[14, 26, 48]]
  train_pre_nms: 600
  train_post_nms: 150
  test_pre_nms: 600
  test_post_nms: 100
head: {kind: fc, pool_size: 4, sampling_ratio: 2, width: 256, samples: 96}
supervised: {steps: 600, optimizer: adamw, lr: 0.001, backbone_lr_share: 0.2, warmup_share: 0.05, decay_share: 0.6}
adaptation: {epochs: 7, lr: 0.001, clip: 10}
