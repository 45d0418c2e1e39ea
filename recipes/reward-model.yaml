# Trains a reward model on pairs. The next phase imitates, of each prompt's right responses, the one that it prefers.
model: HuggingFaceTB/SmolLM2-135M-Instruct

phases:
  - name: rm
    data: {sources: [data/arithmetic-pairs.jsonl]}
    generate: {by: data}
    train:
      loss: reward
      reward: {center_weight: 0.01}
      lora: true
      learning_rate: 3.0e-4
      schedule: linear
      warmup_steps: 2
      batch_size: 8
    evaluate: {hold_out: 0.25}

  - name: policy
    iterations: 2
    data: {sources: [data/arithmetic-train.jsonl], prompts_per_iteration: 32, system: Answer briefly.}
    generate: {n: 4, temperature: 0.8, max_new_tokens: 40}
    score:
      rewards:
        - {kind: math}
        - {kind: model, model: "run:reward-model.rm", weight: 0.1}
    select: {method: best_of_n, min_reward: 0.5}
    train: {learning_rate: 3.0e-5, batch_size: 8}
    evaluate:
      sources: [data/arithmetic-valid.jsonl]
      rewards: [{kind: math}]  # the reward model does not judge what it has taught
