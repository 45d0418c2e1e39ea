"""What runs a model for sampling, judges and teachers. See `protocol.py`."""
