"""Names for temporary things that say which process made them, so that a later one can clear them."""

import functools
import hashlib
import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path

import psutil

NAME_PATTERN = "[0-9a-f]{32}"
ABANDONED_SECONDS = 600.0  # of silence, after which a process on another machine is taken for dead


def fresh_name() -> str:
    return f"{_machine()}{os.getpid():08x}{secrets.token_hex(6)}"


def is_ours(name: str) -> bool:
    return name[:20] == fresh_name()[:20]


def has_exited(name: str) -> bool:
    """True only if it is certain, which it never is of another machine's process."""
    if name[:12] != _machine():
        return False
    pid = int(name[12:20], 16)
    try:
        return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:  # another user's process may be hidden
        return False


@functools.cache
def _machine() -> str:
    """The same for processes that share process ids. Containers can share a host name without doing so."""
    facts = [socket.gethostname()]
    with suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
