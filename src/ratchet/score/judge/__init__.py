"""The `judge` reward: a language model reads an answer, and writes its reasoning and a score."""
