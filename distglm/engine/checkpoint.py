"""The counts of an unfinished or extensible permutation test, in one file that is replaced atomically."""

import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from distglm.errors import DistGLMError
from distglm.kernels.null_counts import NullCounts
from distglm.storage.addresses import Address, public_address
from distglm.storage.files import folder_at, read_bytes, write_bytes

_FORMAT = "distglm_permutation_1"  # changes whenever shuffle k would


@dataclass(frozen=True, repr=False)
class Checkpoint:
    """`identity` names everything, other than the number of shuffles, that the counts depend on."""

    location: Address
    identity: Mapping[str, Any]
    storage_options: dict[str, Any] | None = None

    @property
    def path(self) -> str:
        """For messages."""
        return public_address(self.location)

    def load(self) -> NullCounts | None:
        """The saved counts, if any. The file may know more of the identity than this does so far."""
        content = read_bytes(self.location, self.storage_options)
        if content is None and not folder_at(self.location, self.storage_options).names():
            return None
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(content or b"")) as saved:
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
        buffer = io.BytesIO()
        np.savez(buffer, **{_FORMAT: json.dumps(self.identity), **vars(counts)})
        write_bytes(self.location, buffer.getvalue(), self.storage_options)
