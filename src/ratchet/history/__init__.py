"""What a run's journal says: its state, what is left to do, the gate, reruns and pruning. No worker is needed."""
