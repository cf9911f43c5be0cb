"""Record what Detectron2 computes with generated weights, for tests/models/weights/test_recorded_outputs.py.

DETECTRON2_PYTHON benchmarks/record_detectron2.py
"""

import json
from pathlib import Path

import detectron2
import torch
from agreement import generate_image, generate_state_dict
from detectron2 import model_zoo
from detectron2_runner import ZOO_FPN_CONFIG, build_predictor, run_predictor, run_training_step

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "tests/models/weights/recorded"
TARGET_BOXES = [[10.0, 12.0, 48.0, 60.0], [70.0, 30.0, 140.0, 95.0]]
TARGET_CLASSES = [2, 0]
COMMON_OVERRIDES = {
    "INPUT.MIN_SIZE_TEST": 80,
    "MODEL.ROI_HEADS.NUM_CLASSES": 3,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 8,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 8,
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 8192,  # more than there are anchors, so no loss depends on sampling
}
MODELS = {
    "c4": (
        "COCO-Detection/faster_rcnn_R_50_C4_1x.yaml",
        {"MODEL.ANCHOR_GENERATOR.SIZES": [[16, 32, 64]], "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 6},
    ),
    "fpn": (
        ZOO_FPN_CONFIG,
        {
            "INPUT.FORMAT": "RGB",
            "MODEL.PIXEL_MEAN": [123.675, 116.28, 103.53],
            "MODEL.RESNETS.DEPTH": 18,
            "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
            "MODEL.FPN.OUT_CHANNELS": 32,
            "MODEL.ROI_BOX_HEAD.FC_DIM": 64,
        },
    ),
}


def record_model(name, zoo_config, overrides):
    arguments = [item for pair in (COMMON_OVERRIDES | overrides).items() for item in pair]
    predictor = build_predictor(model_zoo.get_config_file(zoo_config), overrides=arguments)
    shapes = {key: list(tensor.shape) for key, tensor in predictor.model.state_dict().items()}
    predictor.model.load_state_dict(generate_state_dict(shapes))

    rgb_image = generate_image()
    bgr_image = rgb_image[:, :, ::-1].copy()
    detections = run_predictor(predictor, bgr_image)
    model_input = torch.from_numpy(rgb_image if predictor.input_format == "RGB" else bgr_image).permute(
        2, 0, 1
    )
    losses = run_training_step(
        predictor.model, model_input, torch.tensor(TARGET_BOXES), torch.tensor(TARGET_CLASSES)
    )
    recording = {
        "detectron2_version": detectron2.__version__,
        "detections": detections,
        "targets": [TARGET_BOXES, TARGET_CLASSES],
        "losses": losses,
        "config": predictor.cfg.dump(),  # the config.yaml that training writes
        "shapes": shapes,
    }
    (OUTPUT_DIRECTORY / f"{name}.json").write_text(json.dumps(recording, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for name, (zoo_config, overrides) in MODELS.items():
        record_model(name, zoo_config, overrides)
