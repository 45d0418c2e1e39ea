# Group DPO: prefer every right answer to every wrong one. A step computes each once, however many pairs it is in.
model: HuggingFaceTB/SmolLM2-135M-Instruct
iterations: 3

data:
  sources: [{path: data/arithmetic-train.jsonl}]
  prompts_per_iteration: 32
  system: Answer briefly.

generate: {n: 4, temperature: 0.8, max_new_tokens: 40}

score:
  rewards: [{kind: math}]

select: {method: pairs, pairing: all}

train:
  loss: dpo
  reference: previous
  dpo: {beta: 0.1, nll_weight: 1}
  learning_rate: 2.0e-5
  batch_size: 12

evaluate:
  sources: [{path: data/arithmetic-valid.jsonl}]
  test: [{path: data/arithmetic-test.jsonl}]
