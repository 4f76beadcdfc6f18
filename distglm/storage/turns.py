"""How writers aimed at one store take turns, and how they tell that one of them has died.

Each writer keeps a few objects named after it:

- ``begun`` is made first and removed first. Without it a writer may not publish, and the rest is rubbish.
- ``beat`` is touched every few seconds.
- ``claim`` asks for the turn, which a writer has if it then lists no other claim. This needs neither locks
  nor conditional writes, and a dead writer's claim can be removed with no risk of removing a newer one.
- Whatever else it stages.
"""

import random
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from distglm.errors import DistGLMError
from distglm.storage import processes
from distglm.storage.folders import Folder

BEAT_SECONDS = 3.0
LEASE_SECONDS = 30.0  # of silence, after which a writer loses its turn
LONGEST_WAIT_SECONDS = 3600.0

_running: set[str] = set()


@dataclass(frozen=True)
class Writers:
    """The objects ``PREFIX + NAME.KIND`` in a folder. `store` is for messages."""

    folder: Folder
    prefix: str
    store: str

    def key(self, name: str, kind: str) -> str:
        return f"{self.prefix}{name}.{kind}"

    def present(self) -> dict[str, set[str]]:
        """The kinds of object that each writer has."""
        pattern = re.compile(rf"{re.escape(self.prefix)}({processes.NAME_PATTERN})\.([a-z]+)")
        found: dict[str, set[str]] = {}
        for match in filter(None, map(pattern.fullmatch, self.folder.names())):
            found.setdefault(match[1], set()).add(match[2])
        return found

    def is_silent(self, name: str, seconds: float) -> bool:
        if processes.is_ours(name):
            return name not in _running
        if processes.has_exited(name) or (begun := self.folder.age(self.key(name, "begun"))) is None:
            return True
        beat = self.folder.age(self.key(name, "beat"))
        return min(begun, begun if beat is None else beat) > seconds

    def dismiss(self, name: str) -> None:
        """From now on, this writer can't publish."""
        for kind in ("begun", "claim", "beat"):
            self.folder.delete(self.key(name, kind))

    @contextmanager
    def enrolled(self) -> Iterator["Writer"]:
        writer, stop = Writer(self, processes.fresh_name()), threading.Event()

        def beat() -> None:
            while not stop.wait(BEAT_SECONDS):
                with suppress(OSError, DistGLMError):
                    self.folder.touch(writer.key("beat"))

        heart = threading.Thread(target=beat, name="distglm-heartbeat", daemon=True)
        _running.add(writer.name)
        try:
            self.folder.touch(writer.key("begun"))
            heart.start()
            try:
                yield writer
            finally:
                stop.set()
                heart.join()
                with suppress(OSError, DistGLMError):
                    self.dismiss(writer.name)
        finally:
            _running.discard(writer.name)


@dataclass(frozen=True)
class Writer:
    writers: Writers
    name: str

    def key(self, kind: str) -> str:
        return self.writers.key(self.name, kind)

    def take_turn(self) -> None:
        """Wait until no live writer has the turn. It lasts as long as the enrolment."""
        writers, folder = self.writers, self.writers.folder
        deadline, pause = time.monotonic() + LONGEST_WAIT_SECONDS, 0.02
        while time.monotonic() < deadline:
            folder.touch(self.key("claim"))
            if not self._rivals():
                return self.confirm()
            folder.delete(self.key("claim"))
            while time.monotonic() < deadline:
                time.sleep(pause * random.SystemRandom().random())
                pause = min(2 * pause, 2)
                if not self._rivals():
                    break
        raise DistGLMError(
            f"Another process is still publishing {writers.store}. Try again when it has finished."
        )

    def confirm(self) -> None:
        """Call before each step that changes the store: a suspended process may have been taken for dead."""
        if any(self.writers.folder.age(self.key(kind)) is None for kind in ("begun", "claim")):
            raise DistGLMError(
                f"This process fell silent for so long that another took over {self.writers.store}. Run it again."
            )

    def _rivals(self) -> bool:
        """Whether a live writer has a claim. The claims of silent ones are removed."""
        writers, live = self.writers, False
        for name, kinds in writers.present().items():
            if name != self.name and "claim" in kinds:
                if writers.is_silent(name, LEASE_SECONDS):
                    writers.folder.delete(writers.key(name, "claim"))
                else:
                    live = True
        return live
