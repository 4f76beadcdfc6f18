"""What a job would cost, on the cluster that it describes."""

from distglm.errors import DistGLMError
from distglm.jobs.description import Job
from distglm.model.planning import Forecast, Workers, foresee


def plan_job(
    job: Job, workers: int | None = None, threads: int | None = None, memory: str | None = None
) -> Forecast:
    """For a run that fits everything anew. The arguments take the place of the job's own."""
    if step := job.source.step:
        raise DistGLMError(
            f"[{step.options.where}] makes the data, so their chunks can't be known before the run."
        )
    cluster = job.cluster
    if cluster.kind != "threads":
        workers, threads = workers or cluster.n_workers, threads or cluster.threads
    planned = Workers.of(workers, threads, memory or cluster.memory)
    with job.configured(), planned.assumed():
        if (model := job.model()) is None:
            raise DistGLMError(
                "The job fits no model. Its tests each read the outcome once; to see the cost of that, plan a formula."
            )
        return foresee(model, [(test.analysis, test.options) for test in job.tests], planned)
