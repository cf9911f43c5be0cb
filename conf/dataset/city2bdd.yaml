# Cityscapes → BDD100K, 7 of the 8 classes scored. See docs/benchmarks.md.
name: city2bdd
time_of_day: daytime # or night, dawn/dusk, all
groups: object # a group in the masks is one object, as in the paper's copy; or crowd (ignored), or skip
source: null # a directory to search instead of data_root
target: null
source_labels: null # the label directory, if it is separate from the images
target_labels: null
class_map: null # {car:vehicle}: maps a class name in the labels to the model's name
