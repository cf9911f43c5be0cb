# Your own data, with labels in a common format or without labels. See docs/your-data.md.
name: custom
source: null # labelled images; not needed with weights=
target: null # the images to adapt to; labels are only used for scoring
source_labels: null # a label directory or file, if it is separate from the images
target_labels: null
source_splits: null # [train,val]: the training split and the test split; null selects them by name
target_splits: null
class_map: null # {pedestrian:person}: maps a class name in the labels to the model's name
fog: 0.02 # for a Foggy Cityscapes directory with several levels: 0.005, 0.01, 0.02 or all
groups: object # for Cityscapes masks: a group is one object, an ignored crowd, or skip
