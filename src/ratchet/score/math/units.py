"""Units, and other words after a number that say which quantity it is."""

import re
from collections.abc import Sequence
from fractions import Fraction

from ratchet.score.math.mentions import Term
from ratchet.score.math.numerals import as_number

# A unit's names, of which the first stands for all. A plural needs no entry if it only adds an s.
_UNITS = """
mm millimeter millimetre, cm centimeter centimetre 厘米, dm decimeter, m meter metre 米,
km kilometer kilometre 公里 千米, inch inches, ft foot feet, yd yard, mi mile, acre, hectare,
mg milligram, g gram 克, kg kilogram kilo 公斤, μg, lb pound, oz ounce, ton tonne,
ml milliliter millilitre, l liter litre, gal gallon, quart, pint, cup,
tsp teaspoon, tbsp tablespoon, ms millisecond, s sec second 秒, min minute 分钟, h hr hour 小时, day 天, week, month,
yr year, decade, century centuries, am, pm, bc bce, ad ce, $ dollar usd buck, cent ¢ penny pennies, € euro eur,
£ gbp, ¥ yen yuan 元, ₹ rupee, %, ° degree deg, rad radian, c celsius, f fahrenheit, kelvin, mph, kph kmh,
j joule, kj kilojoule, cal calorie, kcal, w watt, kw kilowatt, kwh, v volt, mv, amp ampere, ohm, n newton, kn,
pa pascal, kpa, hz hertz, khz, mhz, ghz, mol mole, byte, kb kilobyte, mb megabyte, gb gigabyte, tb terabyte,
nm, μm, unit, north, south, east, west, increase profit gain, decrease loss, clockwise, counterclockwise anticlockwise
"""
_NAMES = {name: names.split()[0] for names in _UNITS.split(",") for name in names.split()}
# Units that convert into each other, each as a multiple of its smallest.
_FAMILIES = [
    {"mm": 1, "cm": 10, "dm": 100, "m": 1000, "km": 10**6},
    {"inch": 1, "ft": 12, "yd": 36, "mi": 63360},
    {"mg": 1, "g": 1000, "kg": 10**6},
    {"oz": 1, "lb": 16},
    {"ml": 1, "l": 1000},
    {"s": 1, "min": 60, "h": 3600, "day": 86400, "week": 604800},
    {"month": 1, "yr": 12},
    {"cent": 1, "$": 100},
    {"%": 1, "": 100},
]
_SIZES = {unit: (next(iter(family)), size) for family in _FAMILIES for unit, size in family.items()}
_UNIT = re.compile(
    r"\x03?[ -]?(?P<per>/ ?|per )?(?P<shape>square |sq\.? |cubic )?(?P<name>[A-Za-zμ]++(?!['À-ɏ])|[$€£¥₹¢%°](?!\d)|"
    + "|".join(name for name in _NAMES if name >= "一")
    + r")(?: ?\^\{?(?P<power>-?\d)\}?| (?P<shaped>squared|cubed))?"
)
_POWERS = {"squ": "2", "sq ": "2", "sq.": "2", "cub": "3"}
_SPELT_OUT = {"mph": "mi /h", "kph": "km /h", "c": "° c", "f": "° f"}
_MAY_STAND_ALONE = ("$", "€", "£", "¥", "₹", "%", "°")
_PLURAL = re.compile(r"\x03? (?!this|was|has|does|plus|minus|less|times|thus|perhaps|always|unless)([a-z]{3,})s\b")
_FOREIGN = re.compile(r"\x03? (?![a-z]+\b)([^\W\d]{2,}|[^\W\d\x00-\x7f])\x03?\.?$")


def read_unit(text: str, position: int) -> tuple[str, int]:
    """The unit that starts here, such as `km /h` or `cm^2`, and where it ends."""
    parts: list[str] = []
    while len(parts) < 4 and (unit := _UNIT.match(text, position)) and (name := _name(unit, bool(parts))):
        power = unit["power"] or _POWERS.get((unit["shape"] or unit["shaped"] or "")[:3])
        name = name if parts[-1:] == ["°"] else _SPELT_OUT.get(name, name)
        parts.append(f"{'/' * bool(unit['per'])}{name}{f'^{power}' if power else ''}")
        position = unit.end()
    return " ".join(parts), position


def counted_thing(text: str, position: int) -> str:
    """A plural or an unknown symbol that serves as a number's unit: 3 oranges are not 3 apples, nor 3 MeV 3 eV."""
    return noun[1] if (noun := _PLURAL.match(text, position) or _FOREIGN.match(text, position)) else ""


def same_unit(first: str, second: str) -> bool:
    """A missing unit is the question's. "$5" may be "$5 per hour", but "5 km" is not "5 km/h"."""
    short, long = sorted((first, second), key=len)
    return short in ("", long) or (short in _MAY_STAND_ALONE and long.startswith(f"{short} "))


def amount(terms: Sequence[Term]) -> tuple[str, Fraction] | None:
    """One quantity in its smallest unit, even if it is given in falling units, as in "2 hours 30 minutes"."""
    total, last = Fraction(), None
    for term in terms:
        size = _SIZES.get(term.unit)
        if not size or (number := as_number(term.text)) is None:
            return None
        if last and (size[0] != last[0] or size[1] >= last[1] or size[0] == "%" or not 0 < number * size[1] < last[1]):
            return None
        total, last = total + number * size[1], size
    return (last[0], total) if last else None


def _name(unit: re.Match[str], continues: bool) -> str | None:
    written, following = unit["name"], unit.string[unit.end() : unit.end() + 2]
    name = written.lower()
    if name == "in":
        return "inch" if unit["power"] or following in ("", ".", "\x03", "\x03.") else None
    # In `5m`, `5 m + 1` and `5 c` the letter may be a variable.
    if len(name) == 1 and name.isascii() and name.isalpha() and not continues:
        is_apart = unit[0].lstrip("\x03").startswith((" ", "g", "L")) and not re.match(r" ?[-+*=]", following)
        if not is_apart or unit["per"] or written not in "mgshlLJWVCFN":
            return None
    return _NAMES.get(name) or (_NAMES.get(name[:-1]) if len(name) > 2 and name.endswith("s") else None)
