"""The report's colours, for the page and for its plots. Code uses the light ones, which stand for both."""

import re

PALETTE = {
    "paper": ("#ffffff", "#0f1318"),
    "wash": ("#f6f8fa", "#1a2028"),
    "grid": ("#e6e9ed", "#252d37"),
    "rule": ("#dde1e6", "#313a46"),
    "faint": ("#b4bcc6", "#586371"),
    "axis": ("#8b949e", "#6e7a88"),
    "soft": ("#57606a", "#9da8b5"),
    "ink": ("#1f2328", "#e4e9ef"),
    "link": ("#0a66ad", "#6cb6ff"),
    "good": ("#116936", "#62d288"),
    "good-wash": ("#eaf8ef", "#12271b"),
    "warning": ("#d99a00", "#d9a521"),
    "warning-wash": ("#fff8e3", "#2a2210"),
    "bad": ("#c62828", "#ff8a80"),
    "bad-wash": ("#fff0f0", "#2f1718"),
    "series-1": ("#0b6bb5", "#58a6f0"),
    "series-2": ("#d9730d", "#f29a45"),
    "series-3": ("#0a8f68", "#35c49a"),
    "series-4": ("#b8468e", "#e67fc0"),
    "series-5": ("#6b4fbb", "#a994f0"),
    "series-6": ("#8a6d1d", "#cdb04e"),
    "series-7": ("#35a8d6", "#8fe0f5"),
    "series-8": ("#444c56", "#c3ccd6"),
}
"""By the name of its CSS variable, a colour in the light theme and in the dark one."""
LIGHT = {name: light for name, (light, _) in PALETTE.items()}
_VARIABLES = {light: f"var(--{name})" for name, light in LIGHT.items()}


def variable(colour: str) -> str:
    return _VARIABLES.get(colour, colour)


def stylesheet() -> str:
    light, dark = ("".join(f"--{name}:{both[at]};" for name, both in PALETTE.items()) for at in (0, 1))
    return f":root{{{light}}}@media screen and (prefers-color-scheme:dark){{:root{{{dark}}}}}"


def themed(svg: str) -> str:
    """An image sees none of the page's styles, so it carries the same variables."""
    svg = re.sub(r"(?<=: )#[0-9a-f]{6}\b", lambda match: variable(match[0]), svg)
    return svg.replace("</style>", f"{stylesheet()}</style>", 1)
