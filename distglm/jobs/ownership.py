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

if TYPE_CHECKING:
    from distglm.jobs.description import Job


@dataclass(frozen=True)
class Owner:
    """A job is known by its name, or else by its file's place; and, if that moves, by what it asks of which data."""

    who: str
    what: str

    @classmethod
    def of(cls, job: "Job", output: str) -> "Owner":
        def seen_from_output(place: str) -> str:
            return place if files.is_url(output) or files.is_url(place) else os.path.relpath(place, output)

        file, data = map(seen_from_output, (str(job.path), job.source.data.address))
        return cls(digest(job.name, job.name is None and file), digest(job.recorded, data))

    @property
    def recorded(self) -> dict[str, Any]:
        return {"owner": [self.who, self.what]}

    def owns(self, record: Mapping[str, Any]) -> bool:
        return bool({self.who, self.what} & set(record.get("owner", ())))


def claim(job: "Job", key: str, location: str) -> Recorded | None:
    """Refuse a place where this job may not put a store. Returns what a job has left there, if any."""
    options = job.output.options_for(location)
    with Options(key).blamed():
        site = site_at(location, options)
        site.require_replaceable(overwrite=True)
        found = Recorded.at(location, options)
        if job.output.overwrite or (found and Owner.of(job, location).owns(found.record)):
            return found
        if not site.is_vacant():
            name = found and found.record.get("job", {}).get("name")
            whose = f"another job, {name!r}" if name else "no job"
            same = " If it is this job, whose file has moved, give the job a `name` too." if name else ""
            raise DistGLMError(
                f"{files.public_address(location)} already exists, and was written by {whose}. "
                f"To replace it, set output.overwrite = true.{same}"
            )
    return None
