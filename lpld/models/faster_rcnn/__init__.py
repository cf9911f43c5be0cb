"""The reference implementation of Faster R-CNN. `lpld.models.optimizations` adds the fast paths.

Shapes: N images, K classes, R RoIs, A anchors, G ground-truth boxes, S samples, C channels, P bins per side
of a pooled RoI, D embedding width. Logits have K + 1 entries, background last. Feature maps are (N, C, H, W).
Boxes are 0-based x1, y1, x2, y2 in fp32 pixels of the resized image. Image sizes are (height, width).

A box without area is padding: it matches nothing, is never sampled and is never detected.
"""
