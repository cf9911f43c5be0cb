# The strong view. Any transform of pixel values can replace it, such as one from torchvision.transforms.v2.
_target_: lpld.data.transforms.StrongAugmentation
jitter_probability: 0.8
jitter: 0.4 # of brightness, contrast and saturation
hue_jitter: 0.1
grayscale_probability: 0.2
blur_probability: 0.5
blur_sigma: [0.1, 2.0]
erasings: # skipped with method.erase=false
  - {probability: 0.7, scale: [0.05, 0.2], ratio: [0.3, 3.3]}
  - {probability: 0.5, scale: [0.02, 0.2], ratio: [0.1, 6.0]}
  - {probability: 0.3, scale: [0.02, 0.2], ratio: [0.05, 8.0]}
