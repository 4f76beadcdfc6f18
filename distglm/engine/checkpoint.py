"""The counts of an unfinished or extensible permutation test, in one file that is replaced atomically."""

import json
import os
import uuid
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from distglm.errors import DistGLMError
from distglm.kernels.null_counts import NullCounts

_FORMAT = "distglm_permutation_1"  # changes whenever shuffle k would


@dataclass(frozen=True)
class Checkpoint:
    """`identity` names everything, other than the number of shuffles, that the counts depend on."""

    path: Path
    identity: Mapping[str, Any]

    def load(self) -> NullCounts | None:
        """The saved counts, if any. The file may know more of the identity than this does so far."""
        if not self.path.exists():
            return None
        try:
            with np.lib.npyio.NpzFile(self.path) as saved:  # type: ignore[arg-type]
                identity = json.loads(str(saved[_FORMAT]))
                counts = NullCounts(*(saved[field.name] for field in fields(NullCounts)))
        except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise DistGLMError(
                f"{self.path} is not a permutation checkpoint, or is damaged. Choose another path, or delete it."
            ) from error
        if differing := [name for name, value in self.identity.items() if identity.get(name) != value]:
            raise DistGLMError(
                f"The checkpoint {self.path} belongs to another analysis, which differs in: {', '.join(differing)}. "
                "Choose another path, or delete it."
            )
        return counts

    def save(self, counts: NullCounts) -> None:
        partial = self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex}")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    np.savez(file, **{_FORMAT: json.dumps(self.identity), **vars(counts)})
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(self.path)
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            raise DistGLMError(f"Can't write the checkpoint {self.path}: {error}") from error
