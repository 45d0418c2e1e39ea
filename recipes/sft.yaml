# Supervised fine-tuning on the responses that the rows hold. The best checkpoint has the lowest held-out loss.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  # Conversations, and rows with a prompt and a response, need no `columns`.
  sources: [{path: data/arithmetic-train.jsonl, columns: {response: answer}}]

generate: {by: data}

train: {epochs: 1, learning_rate: 3.0e-5, schedule: cosine, batch_size: 16}
