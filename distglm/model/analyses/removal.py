from typing import Any


def remove(fit: Any) -> Any:
    raise NotImplementedError
