"""A run: its state, what to do next, the gate, and the driver that owns its journal and workers."""
