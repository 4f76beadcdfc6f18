from typing import Any


def smoothness(fit: Any) -> Any:
    raise NotImplementedError


def rft(fit: Any) -> Any:
    raise NotImplementedError
