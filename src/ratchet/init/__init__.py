"""`ratchet init`: a first recipe for a file of rows, on this machine."""
