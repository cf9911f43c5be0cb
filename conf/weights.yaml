# The settings of every command that loads a model. See docs/weights.md.
weights: null # a run directory, a model file, a checkpoint of a supported library, or hf://OWNER/NAME
weights_config: null # the config of a Detectron2 or torchvision checkpoint
weights_key: null # which model of a checkpoint that holds several; by default the teacher or EMA
classes: null # [a,b], coco, voc, cityscapes or a file: the class names, if the weights have none
