"""A model behind an OpenAI-compatible chat endpoint. It needs no torch."""
