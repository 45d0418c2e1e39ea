# ReST-EM: the latest model finds right answers, and the starting model is trained on them anew each time.
model: HuggingFaceTB/SmolLM2-135M-Instruct
iterations: 3

data:
  sources: [{path: data/arithmetic-train.jsonl}]
  prompts_per_iteration: 32
  system: Answer briefly.

generate: {n: 4, temperature: 0.6, max_new_tokens: 40}

score:
  rewards: [{kind: math}]

select: {method: best_of_n, min_reward: 1, top_k: 2, accumulate: true}

train: {loss: sft, restart: true, learning_rate: 3.0e-5, batch_size: 8}

evaluate:
  sources: [{path: data/arithmetic-valid.jsonl}]
  test: [{path: data/arithmetic-test.jsonl}]
