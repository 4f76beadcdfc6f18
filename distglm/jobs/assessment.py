"""What a run has to do, given what an earlier run left and how the job and its data have changed since."""

import re
from dataclasses import dataclass
from functools import cached_property

from distglm import __version__
from distglm.jobs.analyses import Test
from distglm.jobs.description import Job
from distglm.jobs.inputs import changed, digest
from distglm.jobs.options import mentions
from distglm.jobs.ownership import Owner, claim
from distglm.jobs.products import Delivery
from distglm.jobs.records import Recorded
from distglm.storage.identity import Change

_ALL_COLUMNS = re.compile(r"(?<![\w.])\.(?![\w.])")  # in a formula


@dataclass(frozen=True)
class Assessment:
    """`earlier` has the results and `made` the data of a step, unless they are absent or are not to be used."""

    job: Job
    earlier: Recorded | None
    made: Recorded | None
    deliveries: list[Delivery]
    forced: bool

    @classmethod
    def of(cls, job: Job, force: bool) -> "Assessment":
        """Refuses outputs that are not the job's to replace."""
        earlier, target = claim(job, "output.path", job.output.path), job.source.target
        made = (
            claim(job, f"{job.source.step.options.where}.out", target) if job.source.step and target else None
        )
        deliveries = [
            Delivery(each, job.output, Owner.of(job, each.location)) for each in job.output.products
        ]
        for delivery in deliveries:
            delivery.check()
        return cls(job, earlier, made, deliveries, force)

    @cached_property
    def data_key(self) -> str:
        """How the data are read or made, apart from what they hold."""
        source = self.job.source
        return digest(__version__, source.recorded, source.step and source.step.options.identity)

    @cached_property
    def fit_key(self) -> str:
        fitting = self.job.fitting
        used = self.variables_in([fitting.recorded] if fitting else [])
        return digest(self.data_key, fitting and fitting.identity, self.job.moderate, used)

    def key_of(self, test: Test) -> str:
        return digest(self.data_key, test.key(self.fit_key), self.variables_in([test.recorded]))

    def variables_in(self, tables: list[dict]) -> list[str]:
        """The store's variables that these options may use. Changes to the others don't matter."""
        formulas = [str(table.get(key, "")) for table in tables for key in ("formula", "other")]
        everything = any(map(_ALL_COLUMNS.search, formulas)) or any(
            t.get("analysis") == "remove" for t in tables
        )
        text = " ".join(str(value) for table in tables for value in table.values())
        return [
            name
            for name in self.job.source.variables
            if everything or mentions(text, name) or not name.isidentifier()  # it may be quoted in any way
        ]

    @cached_property
    def change(self) -> Change:
        """Of the data since the earlier results, if those are fit to build on."""
        if self.forced:
            return changed("the run is forced")
        if self.earlier is None or "keys" not in self.earlier.record:
            return changed("there are no earlier results")
        record = self.earlier.record
        if record["versions"]["distglm"] != __version__:
            return changed(f"the earlier results are from distglm {record['versions']['distglm']}")
        if record["keys"]["data"] != self.data_key:
            return changed("[data] has changed")
        if not self.earlier.is_whole:
            return changed("the earlier results are damaged")
        return self.job.source.change_since(record["inputs"]["data"])

    @cached_property
    def keeps_data(self) -> bool:
        """Whether no step has to make the data."""
        if self.job.source.step is None:
            return True
        return bool(
            not self.forced
            and self.made
            and self.made.record.get("key") == self.data_key
            and self.job.source.change_since(self.made.record["inputs"]).kind == "unchanged"
            and self.made.is_whole
        )

    @property
    def has_model(self) -> bool:
        """Whether the earlier results hold a fit of this model."""
        return bool(self.earlier and self.earlier.record.get("keys", {}).get("fit") == self.fit_key)

    def earlier_number(self, test: Test) -> int | None:
        """Where the earlier results hold what this test would give."""
        if self.change.kind != "unchanged" or self.earlier is None:
            return None
        keys = self.earlier.record["keys"]["tests"]
        return keys.index(key) + 1 if (key := self.key_of(test)) in keys else None

    @cached_property
    def keeps_results(self) -> bool:
        return bool(
            self.earlier
            and self.change.kind == "unchanged"
            and self.has_model
            and self.earlier.record["keys"]["tests"] == list(map(self.key_of, self.job.tests))
            and digest(self.earlier.record["job"]) == digest(self.job.recorded)
        )

    @cached_property
    def undelivered(self) -> list[Delivery]:
        results = self.earlier.record["id"] if self.earlier and self.keeps_results else None
        return [each for each in self.deliveries if results is None or not each.shows(results)]

    @property
    def is_current(self) -> bool:
        return self.keeps_results and self.keeps_data and not self.undelivered

    @property
    def reason(self) -> str:
        if self.change.kind == "changed":
            return self.change.reason
        if not self.has_model:
            return "the model has changed"
        if self.change.kind == "appended":
            return self.change.reason
        if not self.keeps_results:
            return "the tests have changed"
        missing = [each.product.options.where for each in self.undelivered] + ["the data"] * (
            not self.keeps_data
        )
        return f"{' and '.join(missing)} must be written" if missing else "nothing has changed"
