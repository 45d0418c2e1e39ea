"""Independent random streams, each named by what it is for."""

import hashlib
import json


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed that is the same on every machine and in every version."""
    digest = hashlib.sha256(json.dumps([seed, *purpose]).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1
