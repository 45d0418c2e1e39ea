"""The `model` reward: a sequence classifier, or a model with a value head."""
