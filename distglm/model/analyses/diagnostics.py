from typing import Any


def diagnostics(fit: Any) -> Any:
    raise NotImplementedError


def influence(fit: Any) -> Any:
    raise NotImplementedError
