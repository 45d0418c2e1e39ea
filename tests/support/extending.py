"""The examples of docs/extending.md."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
[_RECIPE] = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
OVERRIDES = [*(line.replace(": ", "=", 1) for line in _RECIPE.splitlines()), "train.learning_rate=3e-3"]


def write_files():
    for name, source in re.findall(r"```python\n# (\w+\.py)(?:, continued)?\n(.*?)```", PAGE, re.DOTALL):
        append(name, source)


def append(name, source):
    with Path(name).open("a") as file:
        file.write(f"{source}\n")
