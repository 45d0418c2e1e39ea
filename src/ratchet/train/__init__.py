"""Train: one loop, over any loss and any backend."""
