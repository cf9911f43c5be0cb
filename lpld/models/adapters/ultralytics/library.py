"""Imports Ultralytics with analytics, downloads and automatic installs off. Import it from here only."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

__all__ = ["DEFAULT_CFG", "VERSION", "DetectionModel", "dist2bbox", "make_anchors"]


@contextmanager
def _isolate_import() -> Iterator[None]:
    """Keep the import from reading or writing the user's settings file, and undo its global patches."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    environment = dict(os.environ)
    open_image = Image.open  # the patched function installs a package when it meets a corrupt image
    save = torch.save
    try:
        with TemporaryDirectory() as config_directory, np.printoptions():
            # With WORLD_SIZE > 1 the import waits at a barrier, which the other ranks may never reach.
            os.environ.update(YOLO_CONFIG_DIR=config_directory, YOLO_VERBOSE="false", WORLD_SIZE="1")
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        Image.open = open_image
        torch.save = save


with _isolate_import():
    from ultralytics import __version__ as VERSION
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils import DEFAULT_CFG, checks
    from ultralytics.utils.tal import dist2bbox, make_anchors

checks.AUTOINSTALL = False  # for a program that imported Ultralytics before this module
