"""The `math` reward: finds the answer that a response stands by, and compares it with the reference."""
