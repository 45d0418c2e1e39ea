# Rejection sampling with a judge: a rule finds the right answers, and the judge picks the best written of them.
model: HuggingFaceTB/SmolLM2-135M-Instruct
iterations: 3

data:
  sources: [{path: data/arithmetic-train.jsonl}]
  prompts_per_iteration: 32
  system: Answer briefly.

generate: {n: 4, temperature: 0.6, max_new_tokens: 40}

score:
  rewards:
    - {kind: math}
    # For real work take a larger judge, with `engine: vllm` or behind a `url`.
    - {kind: judge, model: Qwen/Qwen2.5-1.5B-Instruct, only_if: math, max_new_tokens: 256}

select: {method: best_of_n, min_reward: 1}

train: {loss: sft, learning_rate: 3.0e-5, batch_size: 8}

evaluate:
  sources: [{path: data/arithmetic-valid.jsonl}]
  test: [{path: data/arithmetic-test.jsonl}]
  rewards: [{kind: math}]  # so that the gate does not share the judge's tastes
