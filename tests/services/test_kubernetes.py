"""The operator's real client, against a mock of the Kubernetes API whose 'pods' run on loopback."""

import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml
from distributed import LocalCluster

import distglm as dg
from tests.clusters.helpers import assert_right, write_cohort
from tests.services.needs import PATH, ROOT, require_modules
from tests.services.schemas import validate

require_modules("dask_kubernetes", "jsonschema", "kubernetes_validate")

JOB = """
data.path = "cohort.zarr"
model.formula = "y ~ age"
tests = [{{hypothesis = "age"}}]
output.path = "results.zarr"
[cluster]
kind = "kubernetes"
image = "distglm:test"
workers = 1
memory = "2 GiB"
secrets = ["s3"]
env = {{ A = "b" }}
volumes = {{ shared = "{mount}" }}
timeout = {timeout}
"""
DISCOVERY = {
    "/version": {"gitVersion": "v1.35.0"},
    "/api": {"versions": ["v1"]},
    "/api/v1": {"resources": [{"name": "pods", "singularName": "pod", "kind": "Pod", "namespaced": True}]},
    "/apis": {"groups": []},
}


class Api(BaseHTTPRequestHandler):
    def answer(self):
        state, path = self.server, urlsplit(self.path).path.rstrip("/")
        if path in DISCOVERY:
            return self.send(DISCOVERY[path])
        plural, _, name = path.partition("/namespaces/study/")[2].partition("/")
        verb = {"POST": "create", "DELETE": "delete", "GET": "get" if name else "list"}[self.command]
        state.used.add((plural, verb))
        if verb == "create":
            state.created.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            state.exists = True
        found = state.exists and self.resource(plural)
        state.exists &= verb != "delete"
        if verb == "list":
            return self.send({"metadata": {}, "items": [found] if found else []})
        return self.send(found) if found else self.send({"message": "not found", "reason": "NotFound"}, 404)

    do_GET = do_POST = do_DELETE = answer

    def resource(self, plural):
        cluster, port = self.server.created[-1], self.server.scheduler_port
        named = {"metadata": {"name": f"{cluster['metadata']['name']}-scheduler", "namespace": "study"}}
        ready = [{"type": kind, "status": "True"} for kind in ("Ready", "ContainersReady")]
        ports = [{"name": name, "port": port} for name in ("tcp-comm", "http-dashboard")]
        return {
            "daskclusters": cluster | {"status": {"phase": "Running"}},
            "daskworkergroups": named,
            "pods": port and named | {"status": {"phase": "Running", "conditions": ready}},
            # Unlike a ClusterIP, this address needs neither DNS nor port forwarding.
            "services": named
            | {"spec": {"type": "LoadBalancer", "ports": ports, "selector": {"a": "b"}}}
            | {"status": {"loadBalancer": {"ingress": [{"ip": "127.0.0.1"}]}}},
        }[plural]

    def send(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cohort("cohort.zarr")
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        server.used, server.created, server.exists, server.scheduler_port = set(), [], False, None
        config = {
            "clusters": [{"name": "mock", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "mock", "user": {"token": "test"}}],
            "contexts": [
                {"name": "mock", "context": {"cluster": "mock", "user": "mock", "namespace": "study"}}
            ],
            "current-context": "mock",
        }
        Path("kubeconfig").write_text(json.dumps(config))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run(timeout, mount=None):
    Path("job.toml").write_text(JOB.format(mount=mount or Path.cwd(), timeout=timeout))
    env = {name: value for name, value in os.environ.items() if not name.startswith("KUBERNETES")}
    env |= {"PATH": PATH, "KUBECONFIG": str(Path("kubeconfig").absolute()), "no_proxy": "127.0.0.1"}
    return subprocess.run(
        ["distglm", "run", "job.toml"], env=env, capture_output=True, text=True, timeout=200
    )


def test_a_job_creates_uses_and_deletes_its_cluster(api):
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_sync_interval": "1h"}
    with LocalCluster(n_workers=1, processes=False, protocol="tcp", **loopback) as pods:
        pods.scheduler.task_metadata.clear()  # or the KubeCluster would adopt this cluster's name
        api.scheduler_port = pods.scheduler.port
        done = run(timeout=60)
    assert done.returncode == 0, done.stderr
    assert_right(dg.load("results.zarr").effect)
    [created] = api.created
    validate(created)
    assert not api.exists, done.stderr
    documents = yaml.safe_load_all((ROOT / "deploy/kubernetes/cronjob.yaml").read_text())
    [rules] = [each["rules"] for each in documents if each["kind"] == "Role"]
    assert api.used <= {
        (name, verb) for rule in rules for name in rule["resources"] for verb in rule["verbs"]
    }


def test_a_scheduler_that_never_starts_is_given_up_and_deleted(api):
    done = run(timeout=3)
    assert (done.returncode, len(api.created), api.exists) == (69, 1, False), done.stderr
    assert "did not start within" in done.stderr and "Traceback" not in done.stderr


def test_scratch_outside_the_volumes_is_refused_first(api):
    done = run(timeout=3, mount="/elsewhere")
    assert (done.returncode, api.created) == (2, [])
    assert "would not see the scratch folder" in done.stderr
