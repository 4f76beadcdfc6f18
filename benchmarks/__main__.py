"""The engine's benchmarks: python -m benchmarks [WORKLOAD ...]."""

from benchmarks.fitting import correct, missing, robust, small, startup, tall
from benchmarks.harness import main
from benchmarks.wide import wide

if __name__ == "__main__":
    main(wide, tall, missing, robust, small, correct, startup)
