"""A simulation of online GRPO with a 7B model on eight GPUs. See `__main__.py`."""
