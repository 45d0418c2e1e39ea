"""The `transformers` engine, which runs a model in this process."""
