from typing import Any


def anova(fit: Any) -> Any:
    raise NotImplementedError
