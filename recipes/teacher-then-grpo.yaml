# A larger model writes responses, the student imitates the right ones, and GRPO goes on from there.
model: HuggingFaceTB/SmolLM2-135M-Instruct

teacher:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  # Only the teacher sees this. Its responses are then short, and quicker to write and to learn.
  system: You are a calculator. Reply with one equation and no words.
  temperature: 0
  max_new_tokens: 24

data:
  sources: [{path: data/arithmetic-train.jsonl}]
  system: Answer briefly.

generate: {max_new_tokens: 40}

score:
  rewards: [{kind: math}]

evaluate:
  sources: [{path: data/arithmetic-valid.jsonl}]
  test: [{path: data/arithmetic-test.jsonl}]

phases:
  - name: warm
    iterations: 1
    data: {prompts_per_iteration: 600}
    generate: {by: teacher, n: 1}
    select: {min_reward: 1}
    train: {learning_rate: 2.0e-4, schedule: linear, warmup_steps: 5, batch_size: 16, epochs: 3}
  - name: rl
    iterations: 6
    checkpoint_every: 3
    data: {prompts_per_iteration: 64}
    generate: {n: 4}
    select: {method: groups}
    train: {loss: grpo, learning_rate: 1.0e-5, batch_size: 32}
