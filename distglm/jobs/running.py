"""`dg.run`: do what a job file asks, and no more than is still to be done."""

import logging
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from distglm import __version__
from distglm.jobs.assessment import Assessment
from distglm.jobs.clusters import ClusterError, connect
from distglm.jobs.description import Job, load
from distglm.jobs.failures import RetryError
from distglm.jobs.options import Options
from distglm.jobs.rehearsal import Rehearsal, rehearse
from distglm.jobs.stages import Stages, obstacle_to_update
from distglm.jobs.workspace import Workspace, scratch_space, sweep_scratch
from distglm.storage.files import public_address, refusing
from distglm.storage.pinning import reopening
from distglm.storage.writing import check_target, tidy

log = logging.getLogger(__name__)

Action = Literal["unchanged", "fitted", "updated", "reused"]


@dataclass(frozen=True)
class Outcome:
    """What a run did or, with `check`, would do.

    Attributes
    ----------
    action
        ``"unchanged"`` if nothing was to be done; else whether the fit was ``"fitted"``, ``"updated"`` or
        ``"reused"``.
    reason
        Why, in words.
    path
        Of the results, without any credential.
    """

    action: Action
    reason: str
    path: str


def run(path: str | os.PathLike, *, force: bool = False, check: bool = False) -> Outcome:
    """Run a job file, building on its earlier results and on the work of an interrupted run.

    Progress goes to the logger ``distglm.jobs``.

    Parameters
    ----------
    path
        The job, in TOML; docs/jobs.md describes it.
    force
        Compute everything again. It does not allow replacing another job's output.
    check
        Only check the job against its data, and say what a run would do. Nothing is started or written.

    Raises
    ------
    DistGLMError
        If the job is refused. Its subclasses `ClusterError` and `RetryError` mean that a later run may succeed.
    """
    started, job = time.monotonic(), load(path)
    with job.configured():
        log.info("distglm %s, job %s", __version__, job.path)
        state, is_current = _assessed(job, force)
        rehearsal = None
        if check or not is_current:
            rehearsal = rehearse(job)
            with Options("output.path").blamed():
                check_target(job.output.path, True, job.output.options_for(job.output.path))
        if check:
            assert rehearsal is not None
            return _foreseen(state, rehearsal)
        workspace = Workspace(job.output)
        if rehearsal is not None or workspace.is_littered:
            with ExitStack() as stack:
                with Options("output.checkpoints" if job.output.checkpoints else "output.path").blamed():
                    stack.enter_context(workspace.turn())
                state = Assessment.of(job, force)  # another run may have done the work meanwhile
                _tidy(state)
                if not state.is_current:
                    outcome = _perform(state, rehearsal or rehearse(job), workspace)
                    workspace.clear()
                    log.info("Finished in %.1f s", time.monotonic() - started)
                    return outcome
                workspace.clear()
        sweep_scratch(job.cluster)
        log.info("Nothing to do: the job and its inputs are unchanged")
        return _outcome(job, "unchanged", state.reason)


@reopening
def _assessed(job: Job, force: bool) -> tuple[Assessment, bool]:
    state = Assessment.of(job, force)
    return state, state.is_current


def _outcome(job: Job, action: Action, reason: str) -> Outcome:
    return Outcome(action, reason, public_address(job.output.path))


def _foreseen(state: Assessment, rehearsal: Rehearsal) -> Outcome:
    action: Action = "fitted"
    reason = state.reason
    if state.is_current:
        action = "unchanged"
    elif state.has_model and state.change.kind == "unchanged":
        action = "reused"
    elif state.has_model and state.change.kind == "appended" and state.earlier and rehearsal.model:
        obstacle = obstacle_to_update(state.job, state.earlier.fit(), rehearsal.model)
        action, reason = ("fitted", f"{reason}, but {obstacle}") if obstacle else ("updated", reason)
    return _outcome(state.job, action, reason)


def _tidy(state: Assessment) -> None:
    """Finish or remove what a killed run left beside the outputs."""
    output = state.job.output
    for location in filter(None, (output.path, state.job.source.target)):
        tidy(location, output.options_for(location))
    for delivery in state.deliveries:
        delivery.tidy()


def _perform(state: Assessment, rehearsal: Rehearsal, workspace: Workspace) -> Outcome:
    job = state.job
    log.info("Running, since %s", state.reason)
    with ExitStack() as stack:
        with Options("settings.scratch").blamed(), refusing("use", "the scratch folder"):
            scratch = stack.enter_context(scratch_space(job.cluster))
        stages = Stages(state, rehearsal, workspace, scratch)
        if job.cluster.kind != "threads":
            log.info("Connecting to a cluster of kind %r", job.cluster.kind)
        stack.enter_context(connect(job.cluster.model_copy(update={"scratch": str(scratch)})))
        try:
            stages.run()
        except Exception as error:
            if not isinstance(error, RetryError | ClusterError):
                stages.require_same_inputs()  # data that are replaced while being read can cause any error
            raise
    return _outcome(job, stages.action, stages.reason)
