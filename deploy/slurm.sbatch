#!/bin/bash
# Run a job file under SLURM. From the environment that has distglm:
#
#     sbatch deploy/slurm.sbatch job.toml
#
# This job is the driver. With kind = "slurm" under [cluster] it submits a job for each worker, so its
# time must cover their wait in the queue. Options such as --account go before the script's name.
#
#SBATCH --job-name=distglm
#SBATCH --output=distglm-%j.log
#SBATCH --open-mode=append
#SBATCH --cpus-per-task=1
#SBATCH --mem=8G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@60

set -euo pipefail
# With exec, distglm itself gets SLURM's signals, and cancels its workers. The same command resumes.
exec distglm run "${1:?Give a job file: sbatch slurm.sbatch job.toml}" "${@:2}"
