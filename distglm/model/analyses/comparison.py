from typing import Any


def goodness(fit: Any) -> Any:
    raise NotImplementedError


def compare(fit: Any) -> Any:
    raise NotImplementedError


def vif(fit: Any) -> Any:
    raise NotImplementedError
