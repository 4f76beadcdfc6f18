"""Read a job file, and refuse whatever is wrong with its keys and values."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import dask.config
import pydantic
from dask.utils import parse_bytes

from distglm.errors import DistGLMError, listing, unknown
from distglm.jobs.analyses import CORRECTABLE, OF_DATA, Test, analyses, parameters_of
from distglm.jobs.clusters import ClusterSettings
from distglm.jobs.failures import Secrets
from distglm.jobs.inputs import Input
from distglm.jobs.options import Options, check_keys, join, located, parameters, read_options
from distglm.jobs.outputs import Output, read_output
from distglm.jobs.sources import Source, read_source
from distglm.model.correction import correct
from distglm.model.fitting import Model, fit

if TYPE_CHECKING:
    from distglm.jobs.rehearsal import Rehearsal

_TABLES = ("name", "data", "model", "tests", "output", "cluster", "settings")
_ELSEWHERE = {
    "clusters": '[output] as clusters = "clusters.csv"',
    "export": '[output] as maps = "maps"',
    "first_level": "[data.first_level]",
    "moderate": "[model] as moderate = true",
    "regions": "[data.regions]",
    "report": '[output] as report = "report.html"',
}
_Table = TypeVar("_Table", bound=pydantic.BaseModel)


def _size(value: str | int) -> str | int:
    if parse_bytes(value) < 1:
        raise ValueError("it must be a positive size, such as '64 MiB'")
    return value


class _Settings(pydantic.BaseModel, strict=True, alias_generator=lambda name: name.replace("_", "-")):
    block_size: Annotated[str | int, pydantic.AfterValidator(_size)] | None = None
    summary_memory: Annotated[str | int, pydantic.AfterValidator(_size)] | None = None
    scratch: str | None = None
    progress: bool | None = None


@dataclass(frozen=True, repr=False)
class Job:
    """A job file whose keys and values are right. `model` checks it against the data.

    `fitting` has the arguments of `dg.fit`, and is None if no test needs a fit. `settings` are Dask's.
    """

    path: Path
    name: str | None
    source: Source
    fitting: Options | None
    moderate: bool
    tests: tuple[Test, ...]
    output: Output
    cluster: ClusterSettings
    settings: Mapping[str, Any]
    secrets: Secrets

    def __repr__(self) -> str:
        return f"<distglm job {str(self.path)!r}>"

    @contextmanager
    def configured(self) -> Iterator[None]:
        """Apply the job's settings, and keep its credentials out of errors and logs."""
        with self.secrets.guarded(), dask.config.set(dict(self.settings)):
            yield

    def model(self) -> Model | None:
        """The checked model, or None if no test needs one. No worker starts and no outcome is read."""
        return self.rehearsed().model

    def rehearsed(self) -> "Rehearsal":
        from distglm.jobs.rehearsal import rehearse

        with self.configured():
            return rehearse(self)

    @property
    def inputs(self) -> list[Input]:
        """All that the results are computed from."""
        options = [self.fitting, *(test.arguments for test in self.tests)]
        return [*self.source.inputs, *(file for each in options if each for file in each.files)]

    @property
    def recorded(self) -> dict[str, Any]:
        """What results say of the job. Only what is listed here is recorded, so no credential can be."""
        return {
            "name": self.name or self.path.name,
            "data": self.source.recorded,
            "model": self.fitting and {**self.fitting.recorded, "moderate": self.moderate},
            "tests": [test.recorded for test in self.tests],
        }


def load(path: str | os.PathLike) -> Job:
    """Read and check a job file. Nothing is started or written."""
    file = Path(os.path.abspath(os.path.expanduser(path)))  # not resolved: Kubernetes mounts files by links
    document, folder = _parsed(file), file.parent
    secrets = Secrets(document)
    with secrets.guarded():
        check_keys(document, "", _TABLES)
        if not isinstance(name := document.get("name"), str | None):
            raise DistGLMError("name must be text in quotes.")
        for required in ("data", "output"):
            if required not in document:
                raise DistGLMError(f"The job needs a table [{required}] with a path.")
        settings = _validated(_Settings, document.get("settings", {}), "settings")
        settings.scratch = settings.scratch and located(settings.scratch, folder)
        cluster = _validated(ClusterSettings, document.get("cluster", {}), "cluster").relative_to(folder)
        output = read_output(document["output"], folder)
        source = read_source(document["data"], folder, output)
        fitting, moderate, tests = _analysis(document, source, folder)
        config = {f"distglm.{k}": v for k, v in settings.model_dump(by_alias=True, exclude_none=True).items()}
        job = Job(file, name, source, fitting, moderate, tests, output, cluster, config, secrets)
        read = [(each.key, each.location) for each in (*job.inputs, *output.inputs)]
        output.refuse_overlaps(
            [("the job file", str(file)), *read], source.target, settings.scratch or cluster.scratch
        )
        return job


def _parsed(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise DistGLMError(f"Can't read the job file {file}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise DistGLMError(f"{file} is not text in UTF-8, which TOML must be. Save it so.") from None
    except tomllib.TOMLDecodeError as error:
        escape = any(word in str(error) for word in ("scape", "hex value"))
        hint = " Put a path with backslashes in single quotes." if escape else ""
        raise DistGLMError(f"{file} is not valid TOML: {error}.{hint}") from None


def _validated(kind: type[_Table], table: Any, where: str) -> _Table:
    check_keys(table, where, [field.alias or name for name, field in kind.model_fields.items()])
    try:
        return kind.model_validate(table)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = join(where, "".join(map(str, first["loc"][:1])))
        raise DistGLMError(f"{key}: {first['msg'].removeprefix('Value error, ').rstrip('.')}.") from None


def _analysis(
    document: dict[str, Any], source: Source, folder: Path
) -> tuple[Options | None, bool, tuple[Test, ...]]:
    """The options of the fit, whether to moderate it, and the tests."""
    model, tables = document.get("model", {}), document.get("tests", [])
    known = parameters(fit, skip=["data"])
    check_keys(model, "model", [*known, "moderate"])
    if not isinstance(moderate := model.get("moderate", False), bool):
        raise DistGLMError(f"model.moderate must be true or false; got {moderate!r}.")
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise DistGLMError("tests must be a list of tables: start each with [[tests]], in double brackets.")
    tests: list[Test] = []
    for table in tables:
        tests.append(_test(table, tests, model, folder))
    if tests and not any(test.needs_fit for test in tests):
        taken = {key for test in tests if test.analysis in OF_DATA for key in parameters_of(test.analysis)}
        if unused := [key for key in model if key not in taken]:
            raise DistGLMError(
                f"model.{unused[0]} would have no effect, since no test of this job uses a fit."
            )
        return None, False, tuple(tests)
    if source.implies_model:
        if given := [key for key in model if key != "moderate"]:
            raise DistGLMError(f"model.{given[0]}: One subject's model is set under [data.first_level].")
        return Options("data.first_level"), moderate, tuple(tests)
    return read_options(model, "model", known, folder, ["moderate"]), moderate, tuple(tests)


def _test(table: dict[str, Any], earlier: list[Test], model: dict[str, Any], folder: Path) -> Test:
    number = len(earlier) + 1
    where, analysis = f"tests[{number}]", table.get("analysis", "test")
    if not isinstance(analysis, str) or (analysis := analysis.replace("-", "_")) not in analyses():
        if str(analysis) in _ELSEWHERE:
            raise DistGLMError(f"{where}.analysis: Ask for {analysis} under {_ELSEWHERE[analysis]}.")
        raise DistGLMError(f"{where}.analysis: {unknown('analysis', analysis, analyses())}")
    known = parameters_of(analysis)
    inherited = {key: model[key] for key in model if key in known} if analysis in OF_DATA else {}
    arguments = read_options(inherited | table, where, known, folder, ["analysis", "name", "correct"])
    if analysis == "rft" and os.path.isfile(image := located(table.get("mask", ""), folder)):
        arguments = replace(
            arguments, values=arguments.values | {"mask": image}, files=(Input(f"{where}.mask", image),)
        )
    hypothesis = table.get("hypothesis")
    name = table.get("name", hypothesis if isinstance(hypothesis, str) else analysis)
    if not isinstance(name, str):
        raise DistGLMError(f"{where}.name must be text in quotes; got {name!r}.")
    results = tuple(_named(each, earlier, f"{where}.results") for each in arguments.values.get("results", ()))
    return Test(number, name, analysis, arguments, _correction(table, analysis, where, folder), results)


def _correction(table: dict[str, Any], analysis: str, where: str, folder: Path) -> Options | None:
    if (given := table.get("correct")) is None:
        return None
    key = f"{where}.correct"
    if analysis not in CORRECTABLE:
        why = (
            "corrects its own p-values" if analysis in ("permute", "rft") else "gives no p-values to correct"
        )
        raise DistGLMError(f"{key}: The analysis {analysis!r} {why}.")
    if not isinstance(given, str | dict):
        raise DistGLMError(f'{key} must be a method in quotes, such as "fdr", or a table; got {given!r}.')
    known = parameters(correct, skip=["result"])
    if isinstance(given, dict):
        return read_options(given, key, known, folder)
    return replace(read_options({"method": given}, key, known, folder), keyed=False)


def _named(name: str | int, earlier: list[Test], key: str) -> Test:
    found = [test for test in earlier if name in (test.name, test.number)]
    if not found:
        raise DistGLMError(f"{key}: {unknown('earlier test', name, [test.name for test in earlier])}")
    if len(found) > 1:
        numbers = listing(test.number for test in found)
        raise DistGLMError(
            f"{key}: The tests {numbers} are all called {name!r}. Give each a name, or use numbers."
        )
    return found[0]
