# Pascal VOC 2007 + 2012 → Comic2k, 6 of the 20 classes scored. See docs/benchmarks.md.
name: voc2comic
split: official # or all: adapt to and score all 2,000 images, as some papers do
source: null # a folder to look in instead of data_root
target: null
source_labels: null # where the labels lie apart from the images
target_labels: null
class_map: null # {car:vehicle}: a name in the data, then the model's name for it
