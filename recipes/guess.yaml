# A game of up to three turns. Demonstrations of random guesses teach only the form, and the reward teaches the play.
model: HuggingFaceTB/SmolLM2-135M-Instruct

generate:
  environment: guess.py:Guess
  max_new_tokens: 2

evaluate:
  sources: [data/guess-valid.jsonl]
  test: [data/guess-test.jsonl]

phases:
  - name: warm
    data: {sources: [data/guess-demonstrations.jsonl], rows_per_iteration: 64}
    generate: {by: data}
    train: {learning_rate: 5.0e-5, batch_size: 8}
    evaluate: {rewards: [{kind: environment}], test: []}
  - name: play
    iterations: 24
    checkpoint_every: 8
    data: {sources: [data/guess-train.jsonl], prompts_per_iteration: 14}
    generate: {n: 8, batch_size: 128}
    score: {rewards: [{kind: environment}]}
    select: {method: groups}
    train: {loss: grpo, grpo: {entropy_weight: 0.05}, learning_rate: 3.0e-5, batch_size: 112}
