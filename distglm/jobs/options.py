"""A table of a job file as the arguments of a function, checked against that function's own signature."""

import inspect
import os
import re
import types
import typing
from collections import abc
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from distglm.arguments import read_matrix
from distglm.errors import DistGLMError, unknown
from distglm.jobs.failures import is_transient
from distglm.jobs.inputs import Input
from distglm.kernels.robust import Robust
from distglm.model import error_models
from distglm.model.fitted import Fit
from distglm.storage.addresses import absolute, public_address

_Files = os.PathLike | list[os.PathLike]
_Matrix = os.PathLike | list[Any]
# What a file can say for the parameters that take any object. Their paths are read as matrices.
_MATRICES: dict[str, Any] = {
    "adjacency": _Matrix | dict[str, _Matrix | bool],
    "components": list[_Matrix] | dict[str, _Matrix],
    "matrix": _Matrix,
}
_SPELT: dict[Any, Any] = {
    **_MATRICES,
    "bold": _Files,
    "confounds": _Files,
    "events": _Files,
    "h": str | list[Any],
    "new_data": os.PathLike | dict[str, Any],
    "other": str,
    "results": list[str | int],
}
_KEYS = {"h": "hypothesis"}
_PLAIN: dict[Any, tuple[Any, str]] = {
    Any: (pydantic.JsonValue, "any value"),
    bool: (bool, "true or false"),
    float: (pydantic.FiniteFloat, "a number"),
    int: (int, "a whole number"),
    str: (str, "text in quotes"),
}


class _PathText(str):
    """Text that the signature says is a path."""


@dataclass(frozen=True)
class Options:
    """`values` are the arguments; `recorded` has them as written, with the defaults and without credentials.

    `keyed` is False where one value stood for the table, as in ``correct = "fdr"``.
    """

    where: str
    values: dict[str, Any] = field(default_factory=dict)
    recorded: dict[str, Any] = field(default_factory=dict)
    files: tuple[Input, ...] = ()
    keyed: bool = True

    @property
    def identity(self) -> list[Any]:
        return [self.recorded, [each.identity for each in self.files]]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Start a refusal with the key that it is about, or else with the table."""
        try:
            yield
        except DistGLMError as error:
            if type(error) is not DistGLMError or is_transient(error):
                raise
            key = self._culprit(str(error)) if self.keyed else ""
            raise DistGLMError(f"{join(self.where, key)}: {error}") from error

    def _culprit(self, message: str) -> str:
        given = {key: self.recorded[key] for name in self.values if (key := key_of(name)) in self.recorded}
        quoted = re.search(r"'([^']+)'", message) if message.startswith("Unknown") else None
        for found in (
            [key for key, value in given.items() if quoted and value == quoted[1]],
            [key for key, value in given.items() if quoted and mentions(str(value), quoted[1])],
            [key for key in given if mentions(message.partition(". ")[0], key)],
            [key for key, value in given.items() if isinstance(value, str) and mentions(message, value)],
        ):
            if found:
                return found[0]
        return ""


def mentions(text: str, name: str) -> bool:
    return bool(name and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))


def join(where: str, key: str) -> str:
    return ".".join(filter(None, (where, key)))


def key_of(parameter: str) -> str:
    return _KEYS.get(parameter, parameter)


def location_in(table: dict, where: str, key: str, folder: Path) -> str | None:
    """The place that a key names, which need not exist."""
    if key not in table:
        return None
    if not isinstance(text := table[key], str) or not text.strip() or "\0" in text:
        raise DistGLMError(f"{join(where, key)} must be a path or a URL in quotes.")
    return located(text, folder)


def storage_options_in(table: dict, where: str) -> dict | None:
    if not isinstance(options := table.get("storage_options"), dict | None):
        raise DistGLMError(f"{where}.storage_options must be a table, such as {{ anon = true }}.")
    return options


def located(text: str, folder: Path) -> str:
    """A URL as it is, and a path from the job file's folder."""
    return absolute(text if "://" in text else folder / os.path.expanduser(text))


def public(value: Any) -> Any:
    return _leaves(value, public_address)


def parameters(*functions: Callable, skip: Collection[str] = ()) -> dict[str, inspect.Parameter]:
    """The functions' parameters by their keys, with their annotations evaluated."""
    found = {}
    for function in functions:
        hints = typing.get_type_hints(function, localns={"Fit": Fit})
        for name, each in inspect.signature(function).parameters.items():
            if name not in skip:
                annotation = _SPELT.get(name, hints.get(name, Any))
                if each.kind is each.VAR_POSITIONAL and name not in _SPELT:
                    each = inspect.Parameter(name, each.KEYWORD_ONLY, default=())
                    annotation = annotation | list[annotation]  # type: ignore[valid-type]
                found[key_of(name)] = each.replace(annotation=annotation)
    return found


def check_keys(table: Any, where: str, known: Collection[str]) -> None:
    if not isinstance(table, dict):
        raise DistGLMError(f"{where} must be a table, as in [{where}].")
    for key in table:
        if key not in known:
            raise DistGLMError(f"{join(where, key)}: {unknown('key', key, known)}")


def read_options(
    table: Any,
    where: str,
    known: Mapping[str, inspect.Parameter],
    folder: Path,
    besides: Collection[str] = (),
) -> Options:
    """Check a table's keys and types. The keys `besides` are for another to read."""
    check_keys(table, where, [*besides, *known])
    values, recorded, files = {}, {}, list[Input]()
    for key, parameter in known.items():
        if key in table:
            values[parameter.name] = _argument(table[key], join(where, key), parameter, folder, files)
        elif parameter.default is parameter.empty:
            raise DistGLMError(f"{join(where, key)} is missing.")
        if (value := table.get(key, parameter.default)) not in (None, ()):
            recorded[key] = public(value)
    return Options(where, values, recorded, tuple(files))


def _argument(value: Any, key: str, parameter: inspect.Parameter, folder: Path, files: list[Input]) -> Any:
    members = _members(parameter.annotation)
    if isinstance(value, dict) and {Robust, error_models.ErrorModel} & set(members):
        return _built(value, key, Robust in members, folder, files)
    if value is False and types.NoneType in members and parameter.default is not None:
        return None  # TOML has no null
    kind, words = _in_toml(parameter.annotation) or _PLAIN[Any]
    try:
        checked = pydantic.TypeAdapter(kind).validate_python(value)
    except pydantic.ValidationError:
        raise DistGLMError(f"{key} must be {words}; got {public(value)!r}.") from None

    def opened(text: str) -> Any:
        if not isinstance(text, _PathText) or (parameter.name, text) == ("background", "mni"):
            return str(text)
        with Options(key).blamed():
            files.append(Input(key, located(text, folder), bulky=parameter.name == "bold"))
            return read_matrix(files[-1].location) if parameter.name in _MATRICES else files[-1].location

    return _leaves(checked, opened)


def _built(table: dict, key: str, robust: bool, folder: Path, files: list[Input]) -> Any:
    """A `Robust` or an error model, from a table of its own arguments."""
    kind: Any = Robust
    if not robust:
        if not isinstance(table.get("model"), str):
            raise DistGLMError(f'{key}.model is missing. Name the model of the errors, as in model = "AR".')
        with Options(f"{key}.model").blamed():
            kind = error_models.named(table["model"])
    options = read_options(table, key, parameters(kind), folder, () if robust else ["model"])
    files += options.files
    with options.blamed():
        return kind(**options.values)


def _members(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _in_toml(annotation: Any) -> tuple[Any, str] | None:
    """The part of a type that TOML can express, for pydantic and in words."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if len(members := _members(annotation)) > 1:
        paths = os.PathLike in members
        found = [kind for each in members if not (paths and each is str) and (kind := _in_toml(each))]
        union = typing.Union[tuple(kind for kind, _ in found)]  # type: ignore[valid-type]  # noqa: UP007
        return union, ", or ".join(dict.fromkeys(words for _, words in found))
    if annotation is os.PathLike:
        text = Annotated[str, pydantic.Strict(), pydantic.Field(min_length=1, pattern=r"^[^\x00]*$")]
        return Annotated[text, pydantic.AfterValidator(_PathText)], "a path in quotes"
    if origin is Literal:
        return annotation, " or ".join(map(repr, arguments))
    if (origin or annotation) in (list, abc.Sequence):
        item = _in_toml(arguments[0] if arguments else Any)
        return item and (list[item[0]], f"a list (each {item[1]})")  # type: ignore[valid-type]
    if (origin or annotation) in (dict, abc.Mapping):
        label, item = arguments[0] if arguments else str, _in_toml(arguments[1] if arguments else Any)
        return item and (dict[label, item[0]], "a table")  # type: ignore[valid-type]
    if annotation is Any or annotation not in _PLAIN:
        return _PLAIN.get(annotation)
    return Annotated[_PLAIN[annotation][0], pydantic.Strict()], _PLAIN[annotation][1]


def _leaves(value: Any, change: Callable[[str], Any]) -> Any:
    """The value with each piece of text in it changed."""
    if isinstance(value, dict):
        return {key: _leaves(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_leaves(each, change) for each in value]
    return change(value) if isinstance(value, str) else value
