import pytest
from pydantic import ValidationError

from distglm import DistGLMError
from distglm.jobs.clusters import ClusterSettings, connect, description

BATCH = {"kind": "slurm", "workers": 2, "memory": "2 GiB"}


@pytest.mark.parametrize(
    ("table", "named"),
    [
        ({"wokers": 2}, "wokers"),
        ({"kind": "slurn"}, "kind"),
        ({"workers": 0}, "workers"),
        ({"workers": True}, "workers"),
        ({"queue": "short"}, "'queue' doesn't apply to kind 'threads'"),
        ({"kind": "local", "address": "tcp://127.0.0.1:1"}, "'address' doesn't apply"),
        ({"kind": "local", "dashboard": ":8787"}, "a host and a port"),
        ({"kind": "local", "timeout": "soon"}, "length of time"),
        ({"kind": "local", "timeout": 0}, "length of time"),
        ({"kind": "slurm", "workers": 2}, "'memory'"),
        (BATCH | {"memory": "4"}, "with its unit"),
        (BATCH | {"walltime": "120"}, "must have a unit"),
        (BATCH | {"walltime": "10:00"}, "length of time"),
        (BATCH | {"queue": "a\nb"}, "queue"),
        (BATCH | {"env": {"A B": "1"}}, "env"),
        (BATCH | {"kind": "sge", "threads": 2}, "parallel_environment"),
        ({"kind": "scheduler", "address": "a:1", "scheduler_file": "s.json"}, "only one"),
        ({"kind": "scheduler", "tls_key": "key.pem"}, "tls_ca"),
        ({"kind": "kubernetes", "secrets": ["s3"]}, "needs 'image'"),
    ],
)
def test_mistakes_are_refused_by_name(table, named):
    with pytest.raises(ValidationError, match=named):
        ClusterSettings(**table)


def test_nothing_secret_is_shown():
    secret = {"env": {"TOKEN": "hush"}, "prologue": ["login hush"]}
    settings = ClusterSettings(**BATCH, **secret, timeout="90 min")
    assert settings.public() == BATCH | {"threads": 1, "walltime": "1h"}
    assert (settings.memory_bytes, settings.patience) == (2**31, 5400)
    assert "hush" not in repr(settings)
    with pytest.raises(ValidationError) as refusal:
        ClusterSettings(**secret)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    ("more", "extra"), [({}, "hpc"), ({"kind": "kubernetes", "image": "i"}, "kubernetes")]
)
def test_a_missing_package_is_refused_with_its_extra(monkeypatch, more, extra):
    monkeypatch.setattr(description, "find_spec", lambda _: None)
    with pytest.raises(DistGLMError, match=f"'{extra}' extra"), connect(ClusterSettings(**BATCH | more)):
        pass
