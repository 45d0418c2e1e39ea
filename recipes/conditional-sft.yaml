# Conditional SFT: imitate every answer with its reward in the prompt, and then ask for a high reward.
model: HuggingFaceTB/SmolLM2-135M-Instruct
iterations: 3

data:
  sources: [{path: data/arithmetic-train.jsonl}]
  prompts_per_iteration: 32
  system: Answer briefly.

generate: {n: 4, temperature: 0.6, max_new_tokens: 40}

score:
  rewards: [{kind: math}]

select: {method: conditional, target_reward: 1}

train: {loss: sft, learning_rate: 3.0e-5, batch_size: 16}

evaluate:
  sources: [{path: data/arithmetic-valid.jsonl}]
  test: [{path: data/arithmetic-test.jsonl}]
