# From the repository's root:
#   docker build -f infra/Dockerfile -t ratchet:cpu .
#   docker build -f infra/Dockerfile -t ratchet:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.11-slim-bookworm AS base-cpu
# PyPI's torch brings gigabytes of CUDA libraries.
ENV TORCH_INDEX=https://download.pytorch.org/whl/cpu

# The devel image, because vLLM and DeepSpeed compile kernels as they start. KubeRay's probes call wget.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS base-cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/*
# In an environment of its own, because its pins conflict with Prefect's.
ARG VLLM_VERSION=0.32.0
RUN python3 -m venv /opt/vllm && /opt/vllm/bin/pip install --no-cache-dir "vllm==${VLLM_VERSION}"
ENV RATCHET_VLLM=/opt/vllm/bin/vllm

FROM base-${DEVICE}
ENV PATH=/opt/ratchet/bin:$PATH \
    DO_NOT_TRACK=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PYTHONUNBUFFERED=1

RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap \
    && rm -rf /var/lib/apt/lists/*

# torch first, so that a change to Ratchet does not fetch it again.
COPY constraints.txt /src/
RUN python3 -m venv /opt/ratchet \
    && pip install --no-cache-dir --constraint /src/constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch

# Such as deepspeed,wandb
ARG EXTRAS=
# Others' packages, such as ray[default] or what a reward imports
ARG PACKAGES=
COPY . /src/
RUN set -f && pip install --no-cache-dir --constraint /src/constraints.txt "/src${EXTRAS:+[$EXTRAS]}" ${PACKAGES}

# A volume takes the owner of the folder that it is mounted on.
RUN useradd --create-home --uid 10001 ratchet && install --directory --owner ratchet /home/ratchet/.cache
USER 10001
WORKDIR /home/ratchet
# NVIDIA's prints a banner before every command.
ENTRYPOINT []
CMD ["ratchet", "--help"]
