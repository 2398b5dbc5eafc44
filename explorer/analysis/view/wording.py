"""Numbers, shapes and names as people read them."""

from functools import lru_cache

TIMES = "\N{MULTIPLICATION SIGN}"


@lru_cache(maxsize=4096)
def clip(text: str, width: int = 40) -> str:
    """One line of at most `width` characters.

    >>> clip("for batch in loader:\\n    step(batch)", 16)
    'for batch in lo…'
    """
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 1] + "…"


def plural(count: int, noun: str) -> str:
    """A count with its noun.

    >>> plural(1, "op"), plural(1200, "box")
    ('1 op', '1,200 boxes')
    """
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("x") else "s")


@lru_cache(maxsize=4096)
def short_op(name: str) -> str:
    """An operator's name without its namespace and overload.

    >>> short_op("aten.addmm.default"), short_op("aten::relu")
    ('addmm', 'relu')
    """
    parts = name.replace("::", ".").split(".")
    return parts[1] if len(parts) > 1 else name


def bytes_text(count: float) -> str:
    """A size in binary units.

    >>> bytes_text(512), bytes_text(37.2 * 2**20), bytes_text(1002 * 2**20)
    ('512 B', '37.2 MiB', '0.979 GiB')
    """
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def count_text(count: float) -> str:
    """A large number to three digits.

    >>> count_text(81_912_576), count_text(46), count_text(999_999)
    ('81.9 M', '46', '1 M')
    """
    return _scaled(count, 1000, ("", "K", "M", "G", "T", "P")).rstrip()


def parameters_text(count: int) -> str:
    """A model's size, which people give in billions.

    >>> parameters_text(70_600_000_000)
    '70.6 B'
    """
    return count_text(count).replace("G", "B")


def seconds_text(seconds: float) -> str:
    """A duration to three digits.

    >>> seconds_text(0.01234)
    '12.3 ms'
    """
    return _scaled(seconds * 1e6, 1000, ("µs", "ms", "s"))


def _scaled(amount: float, step: int, units: tuple[str, ...]) -> str:
    power = 0
    while round(amount) >= 1000 and power < len(units) - 1:
        amount /= step
        power += 1
    return f"{amount:.3g} {units[power]}" if amount < 100 else f"{amount:,.0f} {units[power]}"
