# A game of up to three turns. Demonstrations of random guesses teach only the form, and the reward teaches the play.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  # Four tokens a turn, where the model's own template takes fifteen. It makes a CPU enough.
  chat_template: >-
    {% for each in messages %}{{ each.content }}{{ eos_token if each.role == 'assistant' else ':' }}{% endfor %}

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
    train: {learning_rate: 1.0e-4, batch_size: 16}
    evaluate: {rewards: [{kind: environment}], test: []}
  - name: play
    iterations: 24
    checkpoint_every: 8
    data: {sources: [data/guess-train.jsonl], prompts_per_iteration: 28}
    generate: {n: 4, batch_size: 112, shard_size: 112}
    score: {rewards: [{kind: environment}]}
    select: {method: groups, scale_advantages: false}
    train: {loss: grpo, grpo: {entropy_weight: 0.02}, learning_rate: 5.0e-5, batch_size: 112}
