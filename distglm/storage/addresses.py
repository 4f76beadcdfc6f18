"""Paths and URLs: telling them apart, joining them, and showing them without credentials."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

Address = str | os.PathLike
Options = dict[str, Any] | None

# A password may hold a slash, but a port is no password, and nor is Azure's container@account.
_CREDENTIALS = re.compile(r"(?<=://)(?<!abfs://)(?<!abfss://)(?:[^/?]*@|[^/@:]*:(?!\d+/|//)[^@]*@)|\?.*")
_SECRET_OPTION = re.compile("key|secret|token|pass|auth|credential|connection_string", re.IGNORECASE)


def is_url(location: Address) -> bool:
    """Whether it needs fsspec. A ``file://`` URL is a path."""
    text = os.fspath(location)
    return "://" in text and not text.startswith(("file://", "local://"))


def absolute(location: Address) -> str:
    """An address that means the same to a worker in another working directory."""
    text = os.fspath(location)
    if is_url(text):
        return text
    return os.path.abspath(os.path.expanduser(re.sub("^(file|local)://", "", text)))


def child(location: Address, name: str) -> str | Path:
    """The address of `name` in a folder: a Path for a path, and text for a URL."""
    if not is_url(location):
        return Path(absolute(location)) / name
    base, mark, query = os.fspath(location).partition("?")
    return f"{base.removesuffix('/')}/{name}{mark}{query}"


def is_within(inner: Address, outer: Address) -> bool:
    """Whether `inner` is `outer` or lies under it."""
    first, second = (
        re.sub("^s3a:", "s3:", public_address(each).rpartition("::")[2])
        if is_url(each)
        else Path(absolute(each)).resolve().as_posix()
        for each in (inner, outer)
    )
    return f"{first.rstrip('/')}/".startswith(f"{second.rstrip('/')}/")


def public_address(location: Address) -> str:
    """The address without a user, password or signature, fit for results and messages."""
    text = os.fspath(location)
    return _CREDENTIALS.sub("", text) if is_url(text) else text


def without_secrets(message: str, url: str, options: Options) -> str:
    """Another library's message, less any credential that it repeats."""
    in_url = [piece for found in _CREDENTIALS.findall(url) for piece in re.split("[:@?&/]", found)]
    for secret in sorted({*in_url, *_secret_values(options or {})} - {""}, key=len, reverse=True):
        message = message.replace(secret, "***")
    return re.sub(r"\w+://\S+", lambda match: public_address(match[0]), message)


def _secret_values(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_values(value)
        elif isinstance(value, str) and _SECRET_OPTION.search(name):
            yield value
