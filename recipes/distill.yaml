# On-policy distillation: the student samples, and learns from a larger model's log-probs of its tokens.
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
iterations: 10
checkpoint_every: 5

data:
  sources: [{path: data/arithmetic-train.jsonl}]
  prompts_per_iteration: 32
  system: Answer briefly.

# A response that is cut off teaches too: the teacher shows where it should have ended.
generate: {n: 1, max_new_tokens: 40}

train:
  loss: distill
  learning_rate: 5.0e-5
  batch_size: 16

evaluate:
  # Without rewards, the gate would compare the divergence from the teacher.
  rewards: [{kind: math}]
  sources: [{path: data/arithmetic-valid.jsonl}]
  test: [{path: data/arithmetic-test.jsonl}]
