# A larger model writes responses, the student imitates the right ones, and GRPO goes on from there.
model: HuggingFaceTB/SmolLM2-135M-Instruct

teacher:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  # Only the teacher sees these. The student adds well and subtracts badly, so they turn a subtraction into an addition.
  system: Name the operation first.
  examples:
    - prompt: Tom has 83 pens and gives away 7. How many are left?
      response: Subtract. Split 83 into 10 and 73. 10 - 7 = 3. 73 + 3 = 76
    - prompt: Sue has 76 eggs and gets 8 more. How many does she have now?
      response: Add. 76 + 8 = 84
    - prompt: Tom has 68 pens and gives away 2. How many are left?
      response: Subtract. Split 68 into 10 and 58. 10 - 2 = 8. 58 + 8 = 66
    - prompt: Kim has 4 bags with 11 nuts in each. How many is that?
      response: Multiply. 4 * 11 = 44
    - prompt: Tom has 71 pens and gives away 4. How many are left?
      response: Subtract. Split 71 into 10 and 61. 10 - 4 = 6. 61 + 6 = 67
    - prompt: Sue has 92 eggs and gets 4 more. How many does she have now?
      response: Add. 92 + 4 = 96
    - prompt: Tom has 95 pens and gives away 9. How many are left?
      response: Subtract. Split 95 into 10 and 85. 10 - 9 = 1. 85 + 1 = 86
  temperature: 0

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
    train: {learning_rate: 1.0e-4, schedule: linear, warmup_steps: 2, batch_size: 16}
    evaluate: {test: []}
  - name: rl
    iterations: 3
    checkpoint_every: 3
    data: {prompts_per_iteration: 64}
    generate: {n: 4}
    select: {method: groups}
    train: {loss: grpo, learning_rate: 2.0e-5, batch_size: 32}
