"""A run's turn at its output, its checkpoints and its scratch space; and clearing up after killed runs."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import dask.config

from distglm import settings
from distglm.errors import DistGLMError
from distglm.jobs.clusters import ClusterSettings
from distglm.jobs.failures import RetryError
from distglm.jobs.inputs import digest
from distglm.jobs.outputs import Output
from distglm.storage import files, processes
from distglm.storage.folders import LocalFolder
from distglm.storage.turns import Writers

log = logging.getLogger(__name__)


def beside(location: str) -> tuple[str, str]:
    """The folder of a path or a URL, and its name there."""
    address, mark, query = location.partition("?") if files.is_url(location) else (location, "", "")
    folder, _, name = address.rstrip("/").rpartition("/")
    return f"{folder}/" * (not folder or folder.endswith("/")) or f"{folder}{mark}{query}", name


class Workspace:
    """A hidden folder beside the output, or in the folder that the job names for checkpoints."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._folder, name = beside(output.path)
        if output.checkpoints:  # other jobs may share it
            self._folder, name = output.checkpoints, f"{name}-{digest(files.public_address(output.path))[:8]}"
        self.storage_options = output.options_for(self._folder)
        self._name = f".{name}.checkpoints"
        self._root = files.child(self._folder, self._name)
        folder = files.folder_at(self._folder, self.storage_options)
        self._runs = Writers(folder, f".{name}.run-", files.public_address(output.path))

    def __truediv__(self, name: str) -> str | Path:
        return files.child(self._root, name)

    @property
    def is_littered(self) -> bool:
        return any(name.startswith((self._name, self._runs.prefix)) for name in self._runs.folder.names())

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for any other run at this output. Were two to overlap after all, each still publishes whole."""
        is_users = os.path.isdir(self._folder) and not self._runs.folder.names()
        if _sweep(self._runs):
            log.info("Waiting for another run that writes %s", self._runs.store)
        try:
            with self._runs.enrolled() as run:
                try:
                    run.take_turn()
                except DistGLMError as error:
                    raise RetryError(str(error)) from error
                _sweep(self._runs)
                yield
        finally:
            if self._output.checkpoints and not (is_users or files.is_url(self._folder)):
                with suppress(OSError):
                    os.rmdir(self._folder)  # only if it is empty

    def keep_only(self, data: str) -> None:
        """Discard the checkpoints of other data, which would otherwise pile up under a job that keeps failing."""
        if files.read_bytes(self / "data", self.storage_options) != data.encode():
            self.clear()
            files.write_bytes(self / "data", data.encode(), self.storage_options)

    def clear(self) -> None:
        files.remove_tree(self._root, self.storage_options)


def sweep_scratch(cluster: ClusterSettings) -> Writers:
    """Remove the scratch space of killed runs."""
    # Each node of a cluster has a temporary folder of its own.
    shared = cluster.kind not in ("threads", "local") and not dask.config.get("distglm.scratch", None)
    folder = (
        Path(cluster.scratch or (Path.cwd() if shared else settings.scratch_folder())).expanduser().absolute()
    )
    runs = Writers(LocalFolder(folder), ".distglm-run-", str(folder))
    with suppress(OSError):
        _sweep(runs)
    return runs


@contextmanager
def scratch_space(cluster: ClusterSettings) -> Iterator[Path]:
    """A private folder for all of a run's scratch files, which a later run can tell to be abandoned."""
    runs = sweep_scratch(cluster)
    with runs.enrolled() as run:
        folder = Path(runs.store, run.key("scratch"))
        try:
            folder.mkdir(mode=0o700)
            with dask.config.set({"distglm.scratch": str(folder)}):
                yield folder
        finally:
            with suppress(OSError):
                runs.folder.remove_tree(folder.name)


def _sweep(runs: Writers) -> bool:
    """Whether any run is alive."""
    alive = False
    for name in runs.present():
        with suppress(PermissionError):  # another user's
            if runs.is_silent(name, processes.ABANDONED_SECONDS):
                runs.dismiss(name)
                runs.folder.remove_tree(runs.key(name, "scratch"))
            else:
                alive = True
    return alive
