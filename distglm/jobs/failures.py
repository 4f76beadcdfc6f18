"""Why a job stopped: whether another try may succeed, and a message that shows no credential."""

import errno
import logging
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from distglm.errors import DistGLMError
from distglm.jobs.clusters import ClusterError
from distglm.storage.addresses import without_secrets

_PASSING = {"EAGAIN", "EBUSY", "EDQUOT", "EFBIG", "EIO", "EMFILE", "ENOMEM", "ENOSPC", "EREMOTEIO", "ESTALE"}
# Of botocore and aiohttp too, which may not be installed.
_PASSING_KINDS = {"ConnectionError", "MemoryError", "TimeoutError", "CommClosedError", "KilledWorker"}
_PASSING_KINDS |= {"StoreChangedError"}
_PASSING_KINDS |= {"ClientConnectionError", "ClientPayloadError", "HTTPClientError", "IncompleteReadError"}
_SHORTEST_SECRET = 5  # to hide a shorter one wherever it occurs would garble the message, and reveal it


class RetryError(DistGLMError):
    """The job failed for a reason that may pass. A rerun resumes from its finished work."""


def is_transient(error: BaseException | None) -> bool:
    """Whether the error or one behind it is a full disk, a failing network or the like."""
    while error is not None:
        status = getattr(error, "status", None)
        if (
            isinstance(error, RetryError)
            or (isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _PASSING)
            or str(error) == "NetCDF: HDF error"  # all that it says of a full disk
            or (isinstance(status, int) and (status >= 500 or status == 429))
            or any(kind.__name__ in _PASSING_KINDS for kind in type(error).__mro__)
        ):
            return True
        error = error.__cause__ or error.__context__
    return False


class Secrets:
    """The credentials in a job file: those in its URLs, its storage options and its workers' environment."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        self._found = set(_secrets(document, hidden=False))

    def removed(self, text: str) -> str:
        options = {f"secret {k}": secret for k, secret in enumerate(self._found)}
        return without_secrets(text, "", options)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Keep them out of every library's log and out of errors, and mark the errors that may pass."""
        factory = logging.getLogRecordFactory()

        def clean_record(*args: Any, **options: Any) -> logging.LogRecord:
            record = factory(*args, **options)
            with suppress(TypeError, ValueError):  # a faulty call is for its handler to report
                if (clean := self.removed(message := record.getMessage())) != message:
                    record.msg, record.args = clean, None
            if record.exc_info and (error := record.exc_info[1]) and self._shown_by(error):
                record.exc_info, record.exc_text = None, self.removed(_in_full(error))
            return record

        logging.setLogRecordFactory(clean_record)
        try:
            yield
        except Exception as error:
            if (safe := self._instead_of(error)) is error:
                raise
            raise safe from (None if self._shown_by(error) else error)
        finally:
            logging.setLogRecordFactory(factory)

    def _shown_by(self, error: BaseException) -> bool:
        return self.removed(text := _in_full(error)) != text

    def _instead_of(self, error: Exception) -> Exception:
        message = self.removed(str(error)) or type(error).__name__
        if is_transient(error) and not isinstance(error, RetryError | ClusterError):
            return RetryError(message)
        if isinstance(error, DistGLMError):
            return type(error)(message) if self._shown_by(error) else error
        if isinstance(error, PermissionError):
            return DistGLMError(message)
        return RuntimeError(self.removed(_in_full(error))) if self._shown_by(error) else error


def _in_full(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def _secrets(value: Any, hidden: bool) -> Iterator[str]:
    """`hidden` is set inside the tables whose values may be credentials."""
    if isinstance(value, Mapping):
        for key, each in value.items():
            if not (
                hidden and re.search("endpoint|region|threads", key, re.IGNORECASE) and "@" not in str(each)
            ):
                yield from _secrets(each, hidden or key in ("storage_options", "env", "prologue"))
    elif isinstance(value, list):
        for each in value:
            yield from _secrets(each, hidden)
    elif isinstance(value, str):
        found = [value, *re.findall(r"=['\"]?([^\s'\"]+)", value)] if hidden else []
        if "://" in value:
            found += re.findall(r"://[^/:@]*:([^@]+)@", value) + re.findall(r"[?&]\w[\w-]*=([^&]{8,})", value)
        yield from (secret for secret in found if len(secret) >= _SHORTEST_SECRET)
