"""The one exception and the one warning that distglm raises on purpose."""

import difflib
from collections.abc import Iterable


class DistGLMError(Exception):
    """A deliberate refusal. The message names the cause."""


class DistGLMWarning(UserWarning):
    """Something legal that the user should know about."""


def listing(values: Iterable[object], limit: int = 10) -> str:
    """Quote the first few values for a message."""
    quoted = [repr(str(value)) for value in values]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more


def unknown(kind: str, name: object, choices: Iterable[object]) -> DistGLMError:
    """The refusal for a misspelt name, with its near matches."""
    names = [str(choice) for choice in choices]
    by_lowercase = {choice.lower(): choice for choice in names}
    near = [by_lowercase[match] for match in difflib.get_close_matches(str(name).lower(), by_lowercase)]
    hint = f" Did you mean {listing(near)}?" if near else ""
    return DistGLMError(f"Unknown {kind} {str(name)!r}.{hint} Available: {listing(names, 25) or 'none'}.")
