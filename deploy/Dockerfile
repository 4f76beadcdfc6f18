# From the repository's root: docker build -f deploy/Dockerfile -t distglm .
FROM python:3.11-slim

ENV NUMBA_CACHE_DIR=/var/cache/distglm MPLCONFIGDIR=/tmp/matplotlib PYTHONUNBUFFERED=1

COPY pyproject.toml README.md /src/
COPY distglm /src/distglm
RUN pip install --no-cache-dir "/src[kubernetes,s3]"

# Compile the kernels of least squares, robust fits and permutation tests. The cache stays writable for
# any user, since other analyses and other processors add to it.
RUN demo=$(mktemp -d) \
    && distglm demo --out "$demo" \
    && distglm fit "$demo/cohort.zarr" "gm ~ age" --test age --out "$demo/fit.zarr" \
    && distglm permute "$demo/cohort.zarr" "gm ~ age" --test age --n 100 --statistic tfce --out "$demo/tfce.zarr" \
    && rm -rf "$demo" "$MPLCONFIGDIR" \
    && chmod -R a+rwX "$NUMBA_CACHE_DIR"

RUN useradd --create-home --uid 1000 distglm
USER 1000
WORKDIR /home/distglm
# No entry point: the Dask operator runs `dask scheduler` and `dask worker` in this image too.
CMD ["distglm", "--help"]
