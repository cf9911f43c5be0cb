"""Recognition of a detector's family from the names and shapes of its tensors."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from lpld.models.serialization import list_pickled_globals
from lpld.utils.errors import LpldError

# Group 1 is the key under which the detector is stored. SSD's head has a `module_list` instead.
DETECTOR_KEY = re.compile(
    r"(?:(.*)\.)?(?:proposal_generator\.rpn_head\.|rpn\.head\.|head\.classification_head\.cls_logits\.)"
)
# The tensors that tell fasterrcnn_resnet50_fpn and its _v2 from torchvision's other Faster R-CNNs.
RESNET50_FPN_SHAPES = {
    "backbone.body.layer3.5.conv2.weight": (256, 256, 3, 3),
    "backbone.body.layer3.5.conv3.weight": (1024, 256, 1, 1),
    "backbone.body.layer3.6.conv1.weight": None,
    "backbone.fpn.extra_blocks.p6.weight": None,
}
V1_SHAPES = {
    "backbone.fpn.inner_blocks.3.0.bias": (256,),
    "rpn.head.conv.1.0.bias": None,
    "roi_heads.box_head.fc6.weight": (1024, 256 * 7 * 7),
}
COCO_V1_SHAPES = {
    "backbone.fpn.inner_blocks.3.bias": (256,),
    "roi_heads.box_head.fc6.weight": (1024, 256 * 7 * 7),
}
V2_SHAPES = {
    "backbone.fpn.inner_blocks.3.1.bias": (256,),
    "rpn.head.conv.1.0.bias": (256,),
    "roi_heads.box_head.5.weight": (1024, 256 * 7 * 7),
}

SEE_SUPPORTED_MODELS = "lpld does not load that family. Give a detector that docs/weights.md lists."
UNSUPPORTED_MODELS = (  # a pattern in a tensor's name or in a pickled class, what the file is, and the remedy
    (
        r"^models\.yolo\.|\.\d+\.anchors$",
        "a detector of the YOLOv5 or YOLOv7 repository",
        SEE_SUPPORTED_MODELS,
    ),
    (
        r"model\.\d+\.(dfl|cv2\.0\.2|one2one_cv2)\.",
        "the state dict of an Ultralytics model, without its architecture",
        "Give the .pt file that Ultralytics wrote, such as weights/best.pt.",
    ),
    (
        r"class_labels_classifier\.|decoder\.layers\.0\.(encoder_attn|final_layer_norm)\.",
        "the weights of a transformers detector, without its config.json",
        "Give the directory that save_pretrained wrote for the model and its image processor.",
    ),
    (r"\brpn_head\.rpn_|\bbbox_head\.|^mm(det|cv|engine)\.", "an MMDetection model", SEE_SUPPORTED_MODELS),
    (
        r"transformer\.decoder\.|decoder\.dec_score_head\.",
        "a DETR variant in the format of its original repository",
        "Convert it to transformers, and give the directory that save_pretrained wrote.",
    ),
    (r"classification_head\.module_list\.", "torchvision's SSD", SEE_SUPPORTED_MODELS),
    (r"\bhead\.cls_subnet\.|\bcls_tower\.", "a RetinaNet or FCOS of Detectron2", SEE_SUPPORTED_MODELS),
    (r"\bhead\.cls_preds\.", "a YOLOX model", SEE_SUPPORTED_MODELS),
    (r"\bclass_net\.", "an EfficientDet model", SEE_SUPPORTED_MODELS),
    (r"\bRCNN_rpn\.", "a model of faster-rcnn.pytorch", SEE_SUPPORTED_MODELS),
    (r"\broi_heads\.box\.", "a model of maskrcnn-benchmark", SEE_SUPPORTED_MODELS),
    (r"\bconv_rpn\w*_w$", "a Caffe2 model of the first Detectron", SEE_SUPPORTED_MODELS),
    (
        r"^((model|module|state_dict|blobs)\.)*(fc|fc1000|classifier(\.\d)?)[._](weight|w)$",
        "an image classifier, without a detection head",
        "Give a trained detector, or train one with method=source.",
    ),
)


def get_checkpoint_family(path: Path, tensors: Mapping[str, Tensor]) -> str:
    """The registry's family for the tensors of a Detectron2 or torchvision detector."""
    if any(name.startswith("proposal_generator.") for name in tensors):
        return "faster_rcnn"
    if any(name.startswith("roi_heads.box.") for name in tensors):
        raise create_unsupported_model_error(path, list(tensors))
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    for version_shapes in (V1_SHAPES, COCO_V1_SHAPES, V2_SHAPES):
        if all(shapes.get(name) == shape for name, shape in (RESNET50_FPN_SHAPES | version_shapes).items()):
            return "faster_rcnn"
    return "torchvision"


def create_unsupported_model_error(path: Path, tensor_names: Sequence[str]) -> LpldError:
    pickled_globals = list_pickled_globals(path)
    for pattern, description, remedy in UNSUPPORTED_MODELS:
        if any(re.search(pattern, name) for name in (*pickled_globals, *tensor_names)):
            return LpldError(f"{path}: is {description}. {remedy}")
    if tensor_names:
        content = f"its first tensor is {tensor_names[0]}"
    else:
        content = (
            f"it holds a Python object ({pickled_globals[0]})" if pickled_globals else "it has no tensors"
        )
    return LpldError(
        f"{path}: holds no detector that lpld recognises ({content}). "
        "Give a trained detector that docs/weights.md lists, or a run's model.safetensors."
    )
