# The core, for configs without a module file.
#   docker build --target core --tag REGISTRY/fullcount-core:0.2.0 .
FROM python:3.11-slim-bookworm AS base

RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv

# Any user may run a container, on any processor, and all of them find the compiled kernels.
ENV NUMBA_CACHE_DIR=/var/cache/numba NUMBA_CPU_NAME=generic
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
WORKDIR /src
COPY pyproject.toml requirements.lock requirements-tfx.lock README.md LICENSE ./

FROM base AS core

# Dependencies first, so that an edit to the source does not install them again.
RUN uv pip install --constraint requirements.lock --requirement pyproject.toml --extra s3
COPY fullcount fullcount
RUN uv pip install --no-deps .

WORKDIR /
RUN python -m fullcount.warm_up && chmod -R a+rwX /var/cache/numba
CMD ["fullcount", "--help"]

# Serves the push folder that is mounted at /models. Set FULLCOUNT_TOKEN when you run it.
#   docker build --target serving --tag REGISTRY/fullcount-serving:0.2.0 .
FROM core AS serving

USER nobody
EXPOSE 8080
CMD ["fullcount", "serve", "/models", "--host", "0.0.0.0"]

# With TFX, Beam and Dask: the default image of `fullcount compile --target kubeflow`.
#   docker build --tag REGISTRY/fullcount:0.2.0 .
FROM base AS pipeline

RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
RUN uv pip install --constraint requirements-tfx.lock --requirement pyproject.toml \
    --extra tfx --extra dask --extra s3
COPY fullcount fullcount
RUN uv pip install --no-deps .

WORKDIR /
RUN python -m fullcount.warm_up && chmod -R a+rwX /var/cache/numba
CMD ["fullcount", "--help"]

# A worker for Dataflow, or for Beam's worker pool. The tag below must be Beam's version in the lock.
#   docker build --target beam --tag REGISTRY/fullcount-beam:0.2.0 .
FROM pipeline AS beam

RUN uv pip install --constraint /src/requirements-tfx.lock gcsfs
COPY --from=apache/beam_python3.11_sdk:2.72.0 /opt/apache/beam /opt/apache/beam
ENTRYPOINT ["/opt/apache/beam/boot"]
CMD []

# The last stage is the one that is built without --target.
FROM pipeline
