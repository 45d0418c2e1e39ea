"""What runs inside a worker. Only these modules, and those below them, import torch."""
