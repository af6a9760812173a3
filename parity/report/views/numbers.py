"""Numbers as the page's script reads them."""

import json
import math


def number(value: float, digits: int = 3) -> float | str:
    """Rounded, so that it is short in JSON. NaN and the infinities become their names."""
    if not math.isfinite(value):
        return json.dumps(value)
    rounded = float(f"{value:.{digits}g}")
    if math.isinf(rounded):
        return value
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e12 else rounded
