"""The demo's made-up task: turn a shipping request into a warehouse line."""

import itertools
import random

_CITIES = ("Oslo", "Lima", "Cairo", "Paris", "Tokyo", "Delhi", "Rome", "Sydney", "Dublin", "Boston")
_COLOURS = ("red", "green", "blue", "black", "white", "yellow")
_ITEMS = ("lamp", "chair", "kettle", "clock", "table", "helmet", "basket", "mirror")
_COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9}
_REQUESTS = (
    "Please send {count} {colour} {item}s to {city}.",
    "Our {city} shop needs {count} {colour} {item}s.",
    "Can {city} get {count} {item}s in {colour}?",
)


def shipping_orders(rows: int) -> list[dict[str, str]]:
    """The same rows every time. No order appears twice, so held-out rows are really unseen."""
    draw = random.Random(0)
    orders = draw.sample(list(itertools.product(_CITIES, _COLOURS, _ITEMS, _COUNTS)), rows)
    return [
        {
            "prompt": draw.choice(_REQUESTS).format(city=city, colour=colour, item=item, count=count),
            "completion": f"SHIP {_COUNTS[count]} x {item} ({colour}) -> {city}",
        }
        for city, colour, item, count in orders
    ]
