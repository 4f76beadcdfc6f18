"""What can't run here, against its schemas and against each other."""

import re
import shlex
import tomllib
from ast import literal_eval

import pytest
import yaml

from distglm.cli import build_parser
from distglm.jobs.clusters import ClusterSettings
from tests.services.needs import ROOT, require_modules
from tests.services.schemas import validate

require_modules("dask_kubernetes", "jsonschema", "kubernetes_validate")

TEXTS = {path.stem: path.read_text() for path in (ROOT / "deploy/kubernetes").glob("*.yaml")}
RESOURCES = {each["kind"]: each for text in TEXTS.values() for each in yaml.safe_load_all(text)}
DASKJOB, CRONJOB = RESOURCES["DaskJob"]["spec"], RESOURCES["CronJob"]["spec"]
DRIVERS = [DASKJOB["job"]["spec"], CRONJOB["jobTemplate"]["spec"]["template"]["spec"]]


def cluster_of(name):
    """Loading the whole job would open its data on S3."""
    return ClusterSettings(**tomllib.loads((ROOT / "workflows" / name).read_text())["cluster"])


@pytest.mark.parametrize("kind", RESOURCES)
def test_manifests_fit_their_schemas(kind):
    validate(RESOURCES[kind])


@pytest.mark.parametrize("name", ["daskjob", "cronjob"])
def test_a_typo_would_fail(name):
    with pytest.raises(Exception, match="envForm"):
        validate(next(yaml.safe_load_all(TEXTS[name].replace("envFrom", "envForm"))))


def test_the_schedule_is_daily_and_never_overlaps():
    assert re.fullmatch(r"[1-5]?\d (1?\d|2[0-3]) \* \* \*", CRONJOB["schedule"])
    assert CRONJOB["concurrencyPolicy"] == "Forbid"


@pytest.mark.parametrize("pod", DRIVERS)
def test_drivers_and_their_job_files_agree(pod):
    [container] = pod["containers"]
    file = build_parser().parse_args(container["args"][1:]).job.removeprefix("/jobs/")
    cluster = cluster_of(file)
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    claim = RESOURCES["PersistentVolumeClaim"]["metadata"]["name"]
    [shared] = [v["name"] for v in pod["volumes"] if v.get("persistentVolumeClaim") == {"claimName": claim}]
    assert cluster.scratch == mounts[shared]
    if cluster.image:
        assert (cluster.image, cluster.volumes) == (container["image"], {claim: cluster.scratch})
        assert cluster.secrets == [source["secretRef"]["name"] for source in container["envFrom"]]


def test_dask_accepts_the_commands_of_the_pods():
    from distributed.cli import dask_scheduler, dask_worker

    from distglm.jobs.clusters.kubernetes import cluster_spec

    made = cluster_spec(cluster_of("nightly.toml"), "made")
    for spec in (made["spec"], DASKJOB["cluster"]["spec"]):
        [worker], [scheduler] = (spec[role]["spec"]["containers"] for role in ("worker", "scheduler"))
        options = dask_worker.main.make_context("worker", worker["args"][2:]).params
        assert (options["dashboard_address"], options["nthreads"]) == ("127.0.0.1:0", 2)
        assert not dask_scheduler.main.make_context("scheduler", scheduler["args"][2:]).params["dashboard"]
        assert literal_eval(scheduler["env"][-1]["value"]) == ["distributed.http.health"]


def test_the_dockerfile_names_real_files_extras_and_commands():
    text = (ROOT / "deploy/Dockerfile").read_text()
    copied = [name for names in re.findall(r"^COPY (.*) \S+$", text, re.MULTILINE) for name in names.split()]
    assert copied and all((ROOT / name).exists() for name in copied)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.search(r"/src\[(.*)\]", text)[1].split(",")) <= extras.keys()
    for command in re.findall(r"&& distglm (.*) \\", text):
        build_parser().parse_args(shlex.split(command))
    assert re.findall(r"^USER (.*)", text, re.MULTILINE) == ["1000"]
