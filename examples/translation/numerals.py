"""Synthetic parallel text: numbers spelled in English and in German, which swaps units and tens."""

import numpy as np

from .text import Pair

# fmt: off
_SMALL = (
    ("one", "ein"), ("two", "zwei"), ("three", "drei"), ("four", "vier"), ("five", "fünf"),
    ("six", "sechs"), ("seven", "sieben"), ("eight", "acht"), ("nine", "neun"), ("ten", "zehn"),
    ("eleven", "elf"), ("twelve", "zwölf"), ("thirteen", "dreizehn"), ("fourteen", "vierzehn"),
    ("fifteen", "fünfzehn"), ("sixteen", "sechzehn"), ("seventeen", "siebzehn"),
    ("eighteen", "achtzehn"), ("nineteen", "neunzehn"),
)
_TENS = (
    ("twenty", "zwanzig"), ("thirty", "dreißig"), ("forty", "vierzig"), ("fifty", "fünfzig"),
    ("sixty", "sechzig"), ("seventy", "siebzig"), ("eighty", "achtzig"), ("ninety", "neunzig"),
)
# fmt: on
_POWERS = ((1000, ("thousand", "tausend")), (100, ("hundred", "hundert")))


def spell(number: int, german: bool) -> list[str]:
    for power, names in _POWERS:
        if number >= power:
            return [*spell(number // power, german), names[german], *spell(number % power, german)]
    if number < 20:
        return [_SMALL[number - 1][german]] if number else []
    tens, units = _TENS[number // 10 - 2][german], spell(number % 10, german)
    return [*units, "und", tens] if german and units else [tens, *units]


def pairs(draws: int = 6000) -> list[Pair]:
    """Distinct numbers of up to six digits."""
    numbers = np.unique((10 ** np.random.default_rng(0).uniform(2, 6, draws)).astype(int))
    return [(spell(number, False), spell(number, True)) for number in numbers.tolist()]
