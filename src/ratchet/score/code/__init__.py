"""The `code` reward: whether the program in a response passes its row's tests."""
