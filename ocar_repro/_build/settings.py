"""Parsing and checking settings.

Names are matched without regard to case or punctuation, and one that matches nothing is refused
with the nearest ones. A value is checked against its annotation, or else the type of its default.
"""

import ast
import difflib
import inspect
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, get_args, get_origin

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from ocar_repro._errors import UsageError

Settings = Mapping[str, Any] | Iterable[str] | None
LONGEST_VALUE = 10_000
_TYPE_FOR_DEFAULT: dict[type, Any] = {int: int | float, float: float, bool: bool, str: str}


def _squeeze(name: object) -> str:
    text = re.sub(r"\+$", "plus", str(name).strip().lower().replace("++", "pp"))
    return re.sub(r"[-_+.\s]", "", text)


def choose(kind: str, name: object, known: Iterable[str], refused: Container[str] = ()) -> str:
    "The one of `known` that `name` spells. An error offers none that would then be `refused`."
    options = list(known)
    names = {_squeeze(option): option for option in options}
    typed = _squeeze(name)
    if name in options:
        return str(name)
    if typed in names:
        return names[typed]
    names = {key: option for key, option in names.items() if option not in refused}
    options = [option for option in options if option not in refused]
    nearest = " or ".join(names[match] for match in difflib.get_close_matches(typed, names))
    hint = f" Did you mean {nearest}?" if nearest else ""
    raise UsageError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(options)}")


def checked(name: str, value: Any, annotation: Any) -> Any:
    "`value`, which may be text, as the type that `annotation` describes."
    if get_origin(annotation) is Literal:
        options = {str(option): option for option in get_args(annotation)}
        return options[choose(f"value of {name}", value, options)]
    if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0:
        value = [item.tolist() if hasattr(item, "tolist") else item for item in value]
    # As text, so that True is not taken for 1 and NumPy's numbers are understood.
    text: Any = str(value).strip()
    if len(text) > LONGEST_VALUE:
        raise UsageError(f"bad value of {name}: it is over {LONGEST_VALUE:,} characters long")
    if re.fullmatch(r"\d+,\d+", text) and annotation is not str and name != "class_order":
        reason = "write numbers without a comma, and with a point for decimals"
        raise UsageError(f"bad value {name}={value}: {reason}")
    if annotation is Any or (annotation is not str and text.startswith(("(", "[", "{", "None"))):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            text = ast.literal_eval(text)
    try:
        result = TypeAdapter(annotation).validate_python(text)
        return json.loads(json.dumps(result, allow_nan=False))  # as a record will hold it
    except ValidationError as error:
        reason = error.errors()[-1]["msg"].replace("Input", "it")
    except (PydanticUserError, TypeError, ValueError):
        reason = "a setting must be a finite number, a text, a truth value or a list of those"
    raise UsageError(f"bad value {name}={value}: {reason}")


def keywords(
    function: Callable[..., Any], after: int | None = None
) -> dict[str, inspect.Parameter]:
    "The keyword-only parameters, or all `after` the first few, each with an annotation."
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # an annotation that only a type checker imports
        signature = inspect.signature(function)
    found = {}
    for index, (name, p) in enumerate(signature.parameters.items()):
        by_name = after is not None and index >= after and p.kind is p.POSITIONAL_OR_KEYWORD
        if p.kind is p.KEYWORD_ONLY or by_name:
            if p.annotation is p.empty or isinstance(p.annotation, str):
                p = p.replace(annotation=_TYPE_FOR_DEFAULT.get(type(p.default), Any))
            found[name] = p
    return found


def pairs(settings: Settings) -> Iterator[tuple[str, Any]]:
    "The keys and values of a mapping, or of `key=value` strings."
    if isinstance(settings, Mapping):
        yield from settings.items()
        return
    for text in settings.split() if isinstance(settings, str) else settings or ():
        key, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"a setting is written key=value, not {text!r}")
        yield key, value
