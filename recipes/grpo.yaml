# GRPO: push each answer up or down by how it compares with the others to its prompt.
model: HuggingFaceTB/SmolLM2-135M-Instruct
iterations: 12
checkpoint_every: 4

data:
  sources: [{path: data/arithmetic-train.jsonl}]
  prompts_per_iteration: 4
  system: Answer briefly.

generate: {n: 4, temperature: 0.8, max_new_tokens: 40}

score:
  rewards: [{kind: math}]

select:
  method: groups
  # Prompts whose answers are all right or all wrong teach nothing, and are replaced.
  refill: {groups: 4, max_prompts: 24}

train:
  loss: grpo
  grpo: {clip_high: 0.28}
  learning_rate: 2.0e-5
  batch_size: 16

evaluate:
  sources: [{path: data/arithmetic-valid.jsonl}]
  test: [{path: data/arithmetic-test.jsonl}]
