"""The environment of guess.yaml."""


class Guess:
    """Three guesses at 1 to 7. Halving the range always wins, and ignoring the hints wins at most 3 games in 7."""

    def reset(self, secret: int, **row: object) -> None:
        self.secret, self.guesses_left = secret, 3

    def step(self, reply: str) -> tuple[str, float, bool]:
        # Nothing may follow the digit, not even a space. Otherwise a reply that never ends would earn as much.
        if len(reply) != 1 or not reply.isdecimal():
            return "That is no digit.", 0, True
        guess = int(reply)
        self.guesses_left -= 1
        if guess == self.secret:
            return "Right", 1, True
        return "Higher" if guess < self.secret else "Lower", 0, not self.guesses_left
