# Learns on a CPU in minutes: small images, the last two stages merged at stride 16, and a light head.
name: r18
pixels: {short_side: 256, max_side: 448}
backbone: {name: resnet18, imagenet: resnet18.tv_in1k, last_stage: 5, frozen_stages: 2}
pyramid: {first_stage: 4, channels: 128, finest_only: true}
rpn:
  anchor_sizes: [[24, 48, 96, 192]]
  train_pre_nms: 2000
  train_post_nms: 300
  test_pre_nms: 1000
  test_post_nms: 300
head: {kind: fc, pool_size: 5, sampling_ratio: 2, width: 256, samples: 128}
supervised: {steps: 3500, optimizer: adamw, lr: 0.0005, backbone_lr_share: 0.04, warmup_share: 0.05, decay_share: 0.6, scale_jitter: 0.2}
adaptation: {epochs: 6, lr: 0.0005, clip: 10, samples: 48, proposals: 1000}
