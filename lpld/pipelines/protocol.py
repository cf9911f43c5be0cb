"""The description of a split and of the evaluation protocol."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lpld import __version__
from lpld.data.datasets import Domain
from lpld.data.sample import Split
from lpld.evaluation.results import Protocol
from lpld.evaluation.scores import SCORING_RULE
from lpld.utils.console import format_count, print_message


def print_split_summary(split: Split) -> Split:
    """Print the split's image count and notes, and return the split."""
    suffix = "" if split.labelled else ", without labels"
    print_message(f"{split.name}: {format_count(len(split.samples), 'image')}{suffix}.")
    for note in split.notes:
        print_message(f"  {note}")
    return split


def compute_listing_fingerprint(paths: Iterable[Path]) -> str:
    """A hash of the files' names and sizes, independent of their directory."""
    listing = [(path.name, path.stat().st_size) for path in paths]
    return hashlib.sha256(repr(listing).encode()).hexdigest()


def describe_protocol(
    domain: Domain,
    split: Split,
    scored: str,
    checkpoint: str,
    hardware: object = None,
    **optional_fields: Any,
) -> Protocol:
    """`scored` names the model or file, and `checkpoint` says how it was selected.

    `Protocol.images` counts the scored images, or all images of a split without labels.
    """
    labelled_count = sum(sample.labels is not None for sample in split.samples)
    return Protocol(
        scored=scored if labelled_count else "nothing: the images have no labels",
        checkpoint=checkpoint,
        split=split.name,
        images=labelled_count or len(split.samples),
        fingerprint=_compute_split_fingerprint(split) if labelled_count else None,
        rule=SCORING_RULE,
        data=dict(domain.protocol),
        notes=list(split.notes),
        hardware=None if hardware is None else str(hardware),
        lpld=__version__,
        **optional_fields,
    )


def _compute_split_fingerprint(split: Split) -> str:
    """A hash of the scored images and their labels, by which `lpld report` groups runs."""
    labelled = [(sample.path, sample.labels) for sample in split.samples if sample.labels is not None]
    digest = hashlib.sha256(compute_listing_fingerprint(path for path, _ in labelled).encode())
    for _, labels in labelled:
        for column in (labels.boxes, labels.classes, labels.difficult, labels.crowd):
            digest.update(column.tobytes())
    return digest.hexdigest()[:16]
