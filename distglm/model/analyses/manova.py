from typing import Any


def manova(fit: Any) -> Any:
    raise NotImplementedError
