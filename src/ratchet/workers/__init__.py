"""Child processes that hold models or run untrusted computations, and that end when their parent does."""
