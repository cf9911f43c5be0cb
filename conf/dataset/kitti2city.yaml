# KITTI → Cityscapes, cars only. See docs/benchmarks.md.
name: kitti2city
groups: object # a group in the masks is one object, as in the paper's copy; or crowd (ignored), or skip
source: null # a folder to look in instead of data_root
target: null
source_labels: null # where the labels lie apart from the images
target_labels: null
class_map: null # {car:vehicle}: a name in the data, then the model's name for it
