"""Check Kubernetes resources offline, strictly enough that a misspelt field fails."""

import functools
from importlib.resources import files

import yaml

KUBERNETES = "1.31"


def validate(resource):
    import jsonschema
    import kubernetes_validate

    if resource["apiVersion"] == "kubernetes.dask.org/v1":
        assert resource.keys() == {"apiVersion", "kind", "metadata", "spec"}
        jsonschema.Draft4Validator(_dask_schema(resource["kind"])).validate(resource["spec"])
        resource = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": resource["metadata"]}
    kubernetes_validate.validate(resource, KUBERNETES, strict=True)


@functools.cache
def _dask_schema(kind):
    folder = files("dask_kubernetes") / "operator/deployment/helm/dask-kubernetes-operator/crds"
    definition = yaml.load((folder / f"{kind.lower()}.yaml").read_text(), yaml.CSafeLoader)
    return _closed(definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"])


def _closed(node):
    if not isinstance(node, dict):
        return node
    closed = {key: _closed(value) for key, value in node.items()}
    return closed | {"additionalProperties": False} if "properties" in node else closed
