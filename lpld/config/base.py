"""Base classes of all configs: they are frozen, and unknown keys are refused."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

Auto = Literal["auto"]
Probability = Annotated[float, Field(ge=0, le=1)]
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Value = TypeVar("Value")


def resolve_auto(value: Value | Auto, default: Value) -> Value:
    return default if isinstance(value, str) else value


class BaseConfig(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )


class TargetConfig(BaseConfig):
    """A Hydra `_target_`. Keys that are not fields are passed to it as keyword arguments."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True, validate_by_name=True)
    # The targets that conf/ ships, with the extra arguments that each accepts.
    builtin_targets: ClassVar[dict[str | None, tuple[str, ...]]] = {}

    target: str | None = Field(default=None, alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        # The signature of any other target is checked when it is instantiated, which requires its import.
        accepted = self.builtin_targets.get(self.target, () if self.target is None else self.arguments)
        for name in self.arguments:
            if name not in accepted:
                raise UnknownKeyError(name)
        return self


class UnknownKeyError(ValueError):
    pass
