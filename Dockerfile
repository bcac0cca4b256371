# Serves a model with a plan, without TensorFlow. The push folder is mounted at /models.
#   docker build --target serving --tag REGISTRY/fullcount-serving:0.1.0 .
FROM python:3.11-slim-bookworm AS serving

RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv

WORKDIR /src
COPY pyproject.toml requirements.lock README.md LICENSE fullcount/serving/requirements.in ./
RUN uv pip install --system --no-cache --compile-bytecode --constraint requirements.lock \
    --requirement requirements.in
COPY fullcount fullcount
RUN uv pip install --system --no-cache --compile-bytecode --no-deps .

WORKDIR /
ENV NUMBA_CACHE_DIR=/var/cache/numba NUMBA_CPU_NAME=generic
RUN python -m fullcount.model.row_encoder && chmod -R a+rwX /var/cache/numba

USER nobody
EXPOSE 8080
CMD ["fullcount", "serve", "/models", "--host", "0.0.0.0"]

# The image for `fullcount compile --target kubeflow`. A pipeline brings its own config and modules.
#   docker build --tag REGISTRY/fullcount:0.1.0 .
FROM python:3.11-slim-bookworm AS pipeline

RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv

WORKDIR /src
COPY pyproject.toml requirements.lock README.md LICENSE ./
# Dependencies first, so that an edit to the source does not install TensorFlow again.
RUN uv pip install --system --no-cache --compile-bytecode --constraint requirements.lock \
    --requirement pyproject.toml --extra dask --extra s3
COPY fullcount fullcount
RUN uv pip install --system --no-cache --compile-bytecode --no-deps .

# Any user may run the pod, on any processor, and all of them find the compiled kernels.
WORKDIR /
ENV NUMBA_CACHE_DIR=/var/cache/numba NUMBA_CPU_NAME=generic
RUN python -m fullcount.warm_up && chmod -R a+rwX /var/cache/numba

CMD ["fullcount", "--help"]

# A worker for Flink, Spark and Dataflow. The tag below must be the version of Beam in the lock.
#   docker build --target beam --tag REGISTRY/fullcount-beam:0.1.0 .
FROM pipeline AS beam

RUN uv pip install --system --no-cache --compile-bytecode --constraint /src/requirements.lock gcsfs
COPY --from=apache/beam_python3.11_sdk:2.72.0 /opt/apache/beam /opt/apache/beam
ENTRYPOINT ["/opt/apache/beam/boot"]
CMD []

# The last stage is the one that is built without --target.
FROM pipeline
