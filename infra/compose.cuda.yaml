# Gives the worker this machine's GPUs: docker compose -f compose.yaml -f compose.cuda.yaml up --build --detach
services:
  setup:
    build: {args: {DEVICE: cuda}}  # the worker's layers, and no second torch
  worker:
    build: {args: {DEVICE: cuda}}
    shm_size: 16gb  # NCCL and vLLM pass tensors through it
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
