"""Rendering: HTML pages, SVG charts, tables, annotated images and W&B panels."""
