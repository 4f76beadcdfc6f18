from typing import Any


def permute(fit: Any) -> Any:
    raise NotImplementedError
