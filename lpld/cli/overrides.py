"""Quotes the user's `key=value` arguments for Hydra, so that paths and names arrive as typed."""

import csv
from collections.abc import Collection
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

TEXT_KEYS = {
    *("out", "resume", "weights", "weights_config", "weights_key", "predictions", "images", "data_root"),
    *("dataset.source", "dataset.target", "dataset.source_labels", "dataset.target_labels"),
    *("logger.project", "logger.group", "logger.name", "mirror"),
}
LIST_KEYS = {"classes", "keep_classes", "runs", "datasets", "dataset.source_splits", "dataset.target_splits"}
MAPPING_KEY = "dataset.class_map"


def is_override(argument: str) -> bool:
    return "=" in argument and not argument.startswith("-")


def is_hydra_key(key: str) -> bool:
    return key.startswith(("hydra.", "hydra/"))


def get_override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote_text(text: str) -> str:
    """`text` as a Hydra string without interpolation."""
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


def convert_override(override: str, groups: Collection[str], is_sweep: bool) -> str:
    """Values get `++`, so that an unknown key reaches our validation, which suggests the right one."""
    key, value = get_override_key(override), override.partition("=")[2]
    if key == "experiment":
        return f"+experiment={value}"
    if key in groups or is_hydra_key(key) or override.startswith("~"):
        return override
    return f"++{key}={_quote_value(key, value, is_sweep)}"


def _quote_value(key: str, value: str, is_sweep: bool) -> str:
    if value == "null":
        return value
    if key == MAPPING_KEY and value.startswith("{") and value.endswith("}"):
        # A list of pairs, since Hydra's grammar has no quotes for a dict's key.
        pairs = []
        for item in filter(str.strip, value[1:-1].split(",")):
            old, _, new = item.rpartition(":")
            pairs.append(_quote_list([_strip_quotes(old.strip()), _strip_quotes(new.strip())]))
        return f"[{','.join(pairs)}]"
    if key in LIST_KEYS and value.startswith("[") and value.endswith("]"):
        return _quote_list(_split_items(value[1:-1]))
    if key in TEXT_KEYS | LIST_KEYS:
        is_swept = is_sweep and key != "out" and "," in value and not Path(value).expanduser().exists()
        return ",".join(map(quote_text, _split_items(value) if is_swept else [_strip_quotes(value)]))
    return value


def _quote_list(items: list[str]) -> str:
    return f"[{','.join(map(quote_text, items))}]"


def _strip_quotes(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def _split_items(text: str) -> list[str]:
    """Split at the commas that are outside quotes."""
    quote = "'" if text.lstrip().startswith("'") or ",'" in text.replace(", ", ",") else '"'
    return [item.strip() for item in next(csv.reader([text], quotechar=quote, skipinitialspace=True))]
