from typing import Any


def predict(fit: Any) -> Any:
    raise NotImplementedError
