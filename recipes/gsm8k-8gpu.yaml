# Rejection sampling on GSM8K with eight 80 GB GPUs: eight vLLM replicas and eight FSDP ranks take turns on them.
# By estimate it needs 150 GB under TMPDIR, and 125 GB of host memory plus a few GB for each replica and rank.
model: Qwen/Qwen2.5-7B-Instruct
iterations: 4  # about one pass over the training set

data:
  sources: [{path: openai/gsm8k, config: main, name: gsm8k}]
  prompts_per_iteration: 2048
  system: Solve the problem step by step, and put the final answer in \boxed{}.

generate:
  engine: vllm
  n: 8
  temperature: 0.8
  max_new_tokens: 512
  shard_size: 2048
  vllm: {replicas: 8, args: [--max-model-len, "2048"]}

score:
  rewards: [{kind: math}]

select: {min_reward: 1, top_k: 2}

train:
  backend: fsdp
  processes: 8
  learning_rate: 2.0e-6
  warmup_steps: 10
  batch_size: 128
  micro_batch_tokens: 8192
  gradient_checkpointing: true

evaluate:
  # The gate decides on 500 training problems, which are then left out of training. The test set decides nothing.
  sources: [{path: openai/gsm8k, config: main, limit: 500, name: held-out}]
  test: [{path: openai/gsm8k, config: main, split: test, name: test}]
  patience: 3
