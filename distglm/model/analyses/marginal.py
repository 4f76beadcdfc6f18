from typing import Any


def means(fit: Any) -> Any:
    raise NotImplementedError


def pairwise(fit: Any) -> Any:
    raise NotImplementedError
