"""The config of `lpld download`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from lpld.config.base import UserPath
from lpld.config.commands import CommandConfig

DownloadName = Literal["voc", "voc2007", "voc2012", "clipart", "watercolor", "comic"]


class DownloadConfig(CommandConfig):
    """The datasets are unpacked in `out`, which defaults to `data_root`."""

    datasets: Annotated[
        tuple[DownloadName, ...],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value or []),
        Field(min_length=1),
    ]
    data_root: UserPath | None = None
    mirror: Annotated[str, Field(pattern="^https?://")] | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_to_data_root(cls, values: dict[str, Any]) -> dict[str, Any]:
        if not values.get("out") and not values.get("data_root"):
            raise ValueError("give data_root=DIR, or set LPLD_DATA in .env")
        return values | {"out": values.get("out") or values["data_root"]}
