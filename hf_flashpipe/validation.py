"""Checks users' values with pydantic, and words its errors so that each names the value and the fix."""

import dataclasses
import difflib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Annotated, Any, get_type_hints

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, WrapValidator, model_validator
from pydantic_core import PydanticCustomError

from hf_flashpipe.errors import FlashPipeError

_KINDS = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "list_type": "a list",
    "tuple_type": "a list",
    "dataclass_type": "an object",
}


def must_be(words: str) -> WrapValidator:
    """For `Annotated`: one wording for all the ways in which a value can fail the type."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("must_be", words) from None

    return WrapValidator(validate)


def one_of(*choices: object) -> BeforeValidator:
    """For `Annotated`, where the choices come from a table."""

    def validate(value: object) -> object:
        if value not in choices:
            raise PydanticCustomError("must_be", f"one of: {', '.join(map(str, choices))}")
        return value

    return BeforeValidator(validate)


Count = Annotated[int, Field(strict=True, gt=0), must_be("a positive whole number")]
Counts = Annotated[Sequence[Count], Field(min_length=1), must_be("a list of positive whole numbers")]
_Halves = Annotated[float, Field(strict=True, gt=0, multiple_of=0.5, allow_inf_nan=False)]
LayerCounts = Annotated[Sequence[_Halves], Field(min_length=1), must_be("a list of positive whole numbers, or halves")]
Size = Annotated[int, Field(strict=True, ge=0), must_be("a whole number, 0 or more")]
Rate = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False), must_be("a number above 0")]
Amount = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False), must_be("a number, 0 or more")]


class Record:
    """A dataclass that `checked` can build from a mapping. Its own errors start with the field's name."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls: Any, values: object) -> object:
        if isinstance(values, dict):
            known = [field.metadata.get("alias", field.name) for field in dataclasses.fields(cls)]
            if not set(values) <= set(known):
                raise PydanticCustomError("unknown_key", "", {"known": known})
        return values


def checked(kind: Any, value: object, name: str, strict: bool | None = None, show: Callable[[Any], str] = repr) -> Any:
    """`value` as a `kind`. `name` is what the user calls it, and `show` writes a value as they did."""
    try:
        return TypeAdapter(kind).validate_python(value, strict=strict)
    except ValidationError as error:
        first, *others = error.errors()
    is_union = not dataclasses.is_dataclass(kind)  # pydantic names a union's members as if they were fields
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in ([] if is_union else first["loc"]))
    name = (name + path).lstrip(".")
    if first["type"] == "unknown_key":
        refuse_unknown_keys(first["input"], first["ctx"]["known"], name)
    if first["type"] == "missing":
        raise FlashPipeError(f"it lacks '{name}'.")
    if first["type"] == "value_error":
        raise FlashPipeError(f"{name}.{first['ctx']['error']}".lstrip("."))
    expected = " or ".join(_KINDS.get(one["type"], one["msg"]) for one in [first, *others * is_union])
    raise FlashPipeError(f"{name or 'its content'} is {show(first['input']):.80}. It must be {expected}.")


def check_fields(instance: Any, prefix: str = "") -> None:
    """Against the annotations of its class. Nothing is converted."""
    kinds = get_type_hints(type(instance), include_extras=True)
    for field in dataclasses.fields(instance):
        checked(kinds[field.name], getattr(instance, field.name), prefix + field.name)


def refuse_unknown_keys(keys: Iterable[object], known: Collection[str], section: str = "") -> None:
    """Raise for the first key that is not `known`, suggesting the nearest one that is."""
    prefix = f"{section}." if section else ""
    for key in keys:
        if key not in known:
            nearest = difflib.get_close_matches(str(key), known, n=1)
            advice = f"Did you mean {prefix}{nearest[0]}?" if nearest else f"Remove it, or use: {', '.join(known)}."
            raise FlashPipeError(f"Unknown key {prefix}{key}. {advice}")
