# Rejection sampling on GSM8K with one 80 GB GPU, on which vLLM and the trainer take turns.
model: Qwen/Qwen2.5-1.5B-Instruct
iterations: 7  # about one pass over the training set

data:
  sources: [{path: openai/gsm8k, config: main, name: gsm8k}]
  prompts_per_iteration: 1024
  system: Solve the problem step by step, and put the final answer in \boxed{}.

generate:
  engine: vllm
  n: 8
  temperature: 0.8
  max_new_tokens: 512
  shard_size: 1024
  vllm: {args: [--max-model-len, "2048"]}

score:
  rewards: [{kind: math}]

select: {min_reward: 1, top_k: 2}

train:
  learning_rate: 5.0e-6
  warmup_steps: 10
  batch_size: 64
  micro_batch_tokens: 4096

evaluate:
  # The gate decides on 500 training problems, which are then left out of training. The test set decides nothing.
  sources: [{path: openai/gsm8k, config: main, limit: 500, name: held-out}]
  test: [{path: openai/gsm8k, config: main, split: test, name: test}]
  patience: 3
