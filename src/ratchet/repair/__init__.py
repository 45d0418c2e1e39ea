"""`ratchet repair`."""
