"""Inference, VOC and COCO metrics, predictions.json and results.json."""
