"""`ratchet doctor`: tries each path on this machine, with the real workers and a model of random weights."""
