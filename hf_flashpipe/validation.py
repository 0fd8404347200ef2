"""Checks users' values with pydantic, and words its errors so that each names the value and the fix."""

import contextlib
import dataclasses
import difflib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Self, get_type_hints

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
    "dict_type": "`key: value` pairs",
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
Share = Annotated[float, Field(strict=True, ge=0, lt=1), must_be("a number from 0 to below 1")]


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


class Mistakes:
    """Gathers errors, and on leaving raises them as one, so that a user mends all in one go."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, FlashPipeError):
            self._add(error)
        elif error is not None:
            return
        if self.found:
            raise _Several(list(dict.fromkeys(self.found))) from error

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """A mistake ends this block alone."""
        try:
            yield
        except FlashPipeError as error:
            self._add(error)

    def _add(self, error: FlashPipeError) -> None:
        self.found += error.args[0] if isinstance(error, _Several) else [str(error)]


class _Several(FlashPipeError):
    def __str__(self) -> str:
        [found] = self.args
        return found[0] if len(found) == 1 else "\n- ".join([f"There are {len(found)} mistakes.", *found])


def valid_values(
    values: Mapping[str, Any],
    kinds: Mapping[str, Any],
    section: str,
    mistakes: Mistakes,
    hints: Mapping[str, str] | None = None,
    *,
    strict: bool | None = True,
) -> dict[str, Any]:
    """Those whose key is known and whose type is right, as they are. The others are noted."""
    valid = {}
    for key, value in values.items():
        with mistakes.noted():
            refuse_unknown_keys([key], kinds, section, hints)
            checked(kinds[key], value, f"{section}.{key}".lstrip("."), strict=strict)
            valid[key] = value
    return valid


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
    expected = " or ".join(dict.fromkeys(_KINDS.get(one["type"], one["msg"]) for one in [first, *others * is_union]))
    raise FlashPipeError(f"{name or 'its content'} is {show(first['input']):.80}. It must be {expected}.")


def check_fields(instance: Any, prefix: str = "") -> None:
    """Against the annotations of its class. Nothing is converted."""
    kinds = get_type_hints(type(instance), include_extras=True)
    with Mistakes() as mistakes:
        for field in dataclasses.fields(instance):
            with mistakes.noted():
                checked(kinds[field.name], getattr(instance, field.name), prefix + field.name)


def refuse_unknown_keys(
    keys: Iterable[object], known: Collection[str], section: str = "", hints: Mapping[str, str] | None = None
) -> None:
    """Suggests the nearest that is `known`. `hints` has the whole name of what other programs' keys are here."""
    prefix = f"{section}." if section else ""
    with Mistakes() as mistakes:
        for key in (str(key) for key in keys if key not in known):
            nearest = [prefix + name for name in difflib.get_close_matches(key, known, n=1)]
            meant = (hints or {}).get(key) or next(iter(nearest), None)
            advice = f"Did you mean {meant}?" if meant else f"Remove it, or use: {', '.join(known)}."
            mistakes.found.append(f"Unknown key {prefix}{key}. {advice}")
