"""One stage over plain files, with no store: the same stage functions and workers as in the loop."""
