# Teaches a very small model to multiply with a calculator: 32 demonstrations, then its own right episodes.
model: HuggingFaceTB/SmolLM2-135M-Instruct

generate:
  tools: [calculator.py:calculator]
  max_turns: 3
  max_new_tokens: 48

train: {learning_rate: 1.0e-4, batch_size: 4}

evaluate:
  sources: [data/calculator-valid.jsonl]
  test: [data/calculator-test.jsonl]

phases:
  - name: warm
    data: {sources: [data/calculator-demonstrations.jsonl], rows_per_iteration: 32}
    generate: {by: data}
    train: {epochs: 2}
    evaluate: {rewards: [{kind: math}], test: []}
  - name: practice
    iterations: 1
    data: {sources: [data/calculator-train.jsonl], prompts_per_iteration: 16}
    generate: {n: 2}
    score: {rewards: [{kind: math}]}
    select: {min_reward: 1}
    train: {learning_rate: 2.0e-5}
