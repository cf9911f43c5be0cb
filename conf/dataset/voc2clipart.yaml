# Pascal VOC 2007 + 2012 → Clipart1k, 20 classes. See docs/benchmarks.md.
name: voc2clipart
split: official # or all: adapt to and score all 1,000 images, as some papers do
source: null # a directory to search instead of data_root
target: null
source_labels: null # the label directory, if it is separate from the images
target_labels: null
class_map: null # {car:vehicle}: maps a class name in the labels to the model's name
