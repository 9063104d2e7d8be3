# One image is the operator and every role of a run. BASE needs Python 3.11 or later, with pip.
#
#   CUDA: docker build -t REGISTRY/headway:0.1.0-cuda .
#   CPU:  docker build -t REGISTRY/headway:0.1.0 --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu .
ARG BASE=python:3.12-slim
FROM ${BASE}

ENV PATH=/opt/headway/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
# PyPI's torch brings its own CUDA libraries, so the node needs only the driver, which GKE mounts at this path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ARG TORCH_INDEX=
COPY constraints.txt /source/
RUN python3 -m venv /opt/headway \
 && pip install --constraint /source/constraints.txt ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch
# Triton, which comes with a GPU's torch, and torch.compile build small native modules at run time.
RUN if pip show --quiet triton 2>/dev/null; then \
      apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*; \
    fi

# The dependencies get a layer of their own, which a change to the code leaves as it is.
COPY pyproject.toml /source/
RUN python -c 'import tomllib; print(*tomllib.load(open("/source/pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
    > /source/requirements.txt \
 && pip install --constraint /source/constraints.txt --requirement /source/requirements.txt

COPY README.md /source/
COPY services /source/services
COPY operator /source/operator
RUN pip install --no-deps /source

USER 10001:10001
WORKDIR /tmp
ENTRYPOINT ["headway"]
