from typing import Any


def moderate(fit: Any) -> Any:
    raise NotImplementedError
