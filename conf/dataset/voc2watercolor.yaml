# Pascal VOC 2007 + 2012 → Watercolor2k, 6 of the 20 classes scored. See docs/benchmarks.md.
name: voc2watercolor
split: official # or all: adapt to and score all 2,000 images, as some papers do
source: null # a directory to search instead of data_root
target: null
source_labels: null # the label directory, if it is separate from the images
target_labels: null
class_map: null # {car:vehicle}: maps a class name in the labels to the model's name
