"""Whose an output is. A job replaces its own, and nobody else's unless it is told to."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from distglm.errors import DistGLMError
from distglm.jobs.inputs import digest
from distglm.jobs.options import Options
from distglm.jobs.records import Recorded
from distglm.storage import files
from distglm.storage.sites import site_at
from distglm.storage.writing import check_target

if TYPE_CHECKING:
    from distglm.jobs.description import Job


@dataclass(frozen=True)
class Owner:
    """A job is known by its name, or else by its file's place; and, wherever that has moved, by what it asks."""

    who: str
    what: str

    @classmethod
    def of(cls, job: "Job") -> "Owner":
        output = job.output.path
        place = str(job.path) if files.is_url(output) else os.path.relpath(job.path, output)
        return cls(digest(job.name, job.name is None and place), digest(job.recorded))

    @property
    def recorded(self) -> dict[str, Any]:
        return {"owner": [self.who, self.what]}

    def owns(self, record: Mapping[str, Any]) -> bool:
        return bool({self.who, self.what} & set(record.get("owner", ())))


def claim(job: "Job", key: str, location: str) -> Recorded | None:
    """Refuse a place where this job may not put a store. Returns what a job has left there, if any."""
    options = job.output.options_for(location)
    with Options(key).blamed():
        check_target(location, True, options)
        found = Recorded.at(location, options)
        if job.output.overwrite or (found and Owner.of(job).owns(found.record)):
            return found
        if not is_vacant(location, options):
            whose = f"another job, {found.record['job']['name']!r}" if found else "no job"
            same = " If it is this job under another path, give the job a name too." if found else ""
            raise DistGLMError(
                f"{files.public_address(location)} already exists, and was written by {whose}. "
                f"To replace it, set output.overwrite = true.{same}"
            )
    return None


def is_vacant(location: str, storage_options: dict | None) -> bool:
    return site_at(location, storage_options).is_vacant()
