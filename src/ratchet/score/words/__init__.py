"""The rewards for answers in words: `match` and `choice`. They read a reply with the means of `score/math`."""
