"""The supported values of `model_type`, and the differences between them."""

from dataclasses import dataclass, replace

from lpld.config.model import AdaptationRecipe

SOFTMAX_RECIPE = AdaptationRecipe(
    epochs=2,
    batch_size=4,
    optimizer="adamw",
    lr=1.5e-5,
    warmup_steps=10,
    clip=0.1,
    hpl_threshold=0.9,  # DETR's background weight of 0.1 inflates its scores: 0.9 means odds of about 1:1
    guard_threshold=0.5,  # soft labels move high scores towards the middle even while AP50 increases
    hpl_nms_iou=0.5,
    ignore_threshold=0.1,
    soft_label_weight=5,  # DETR divides its cross-entropy by about 13 per image, and the soft labels by 64
    scale_range=(0.55, 0.95),  # the student learns small objects from those that the teacher sees larger
)
SIGMOID_RECIPE = SOFTMAX_RECIPE.model_copy(
    update={"hpl_threshold": 0.5, "guard_threshold": 0.3, "ignore_threshold": 0.2}
)


@dataclass(frozen=True)
class Architecture:
    name: str
    processor_class: str  # the name of the image processor in `transformers`
    recipe: AdaptationRecipe = SIGMOID_RECIPE
    has_background_logit: bool = False  # softmax over K + 1 logits; otherwise a sigmoid per class
    max_detections: int | None = None  # the processor's `top_k`; None is the number of queries
    requires_size_multiple: bool = False  # the input's sides must be multiples of the coarsest stride
    queries_first: bool = False  # in training, whether the inference queries precede the additional ones
    layers_first: bool = True  # auxiliary outputs are (layers, batch, ...), not (batch, layers, ...)


_RT_DETR = Architecture("RT-DETR", "RTDetrImageProcessor", requires_size_multiple=True, layers_first=False)

ARCHITECTURES = {
    "detr": Architecture("DETR", "DetrImageProcessor", SOFTMAX_RECIPE, has_background_logit=True),
    "conditional_detr": Architecture("Conditional DETR", "ConditionalDetrImageProcessor", max_detections=100),
    "deformable_detr": Architecture("Deformable DETR", "DeformableDetrImageProcessor", max_detections=100),
    "rt_detr": _RT_DETR,
    "rt_detr_v2": replace(_RT_DETR, name="RT-DETRv2"),
    "d_fine": replace(_RT_DETR, name="D-FINE"),
    "rf_detr": Architecture(
        "RF-DETR", "RfDetrImageProcessor", requires_size_multiple=True, queries_first=True
    ),
}
