"""A season, as the waves that stand out of a column's spectrum."""

import numpy as np

from jaxbreg.tables.changes.drift import normal_cost, plain_steps, whitened
from jaxbreg.tables.changes.series import TINY, clipped

FEWEST_CYCLES, MOST_WAVES = 2.5, 24
PADDING = 4  # frequencies tried for each row, at least
FIRST_PRICE, LATER_PRICE = 7.0, 3.0  # nats for a wave, beyond the log of the number of rows
LONG_LEVEL = 12  # rows


def season(values: np.ndarray, shortest: int, threshold: float) -> np.ndarray:
    """The sum of the waves, less those that only trace long levels, which are segments."""
    waves: list[np.ndarray] = []
    while len(waves) < MOST_WAVES:
        price = np.log(len(values)) + (LATER_PRICE if waves else FIRST_PRICE)
        if (wave := _strongest_wave(values - sum(waves), price)) is None:
            break
        waves.append(wave)
    none = np.zeros(len(values))
    quick = [wave for wave in waves if np.diff(wave > 0).mean() > 1 / LONG_LEVEL]
    # Steps at even intervals make slow waves too, and may show once the quick ones are gone.
    rest = (values - sum(quick, none))[None]
    if 0 < len(quick) < len(waves) and len(plain_steps(rest, rest, shortest, threshold)[0]) > 2:
        return sum(quick, none)
    return sum(waves, none)


def _strongest_wave(values: np.ndarray, price: float) -> np.ndarray | None:
    """It is fitted to clipped AR(1) innovations, in which a trend or a step is small."""
    if (n := len(values)) <= 2 * FEWEST_CYCLES:
        return None
    centred = values - values.mean()
    phi = max(centred[1:] @ centred[:-1] / (centred @ centred + TINY), 0)
    shocks = clipped(centred[1:] - phi * centred[:-1])
    size = PADDING << n.bit_length()
    power = np.abs(np.fft.rfft(shocks, size)) ** 2
    peak = (lowest := int(FEWEST_CYCLES * size / n)) + power[lowest:].argmax()
    # A step has power at all low frequencies, so a wave must stand out of its neighbours too.
    if power[peak] <= np.log(n) * max(shocks @ shocks, np.median(power[peak // 2 : 2 * peak])):
        return None
    wave, time = np.exp(2j * np.pi * peak / size * np.arange(n)), np.linspace(-1, 1, n)
    # The terms in time let the wave grow, and correct its frequency.
    terms = np.array([wave.real, wave.imag, time * wave.real, time * wave.imag])
    design = np.vstack([terms[:, 1:] - phi * terms[:, :-1], np.ones(n - 1), time[1:]])
    sizes = np.linalg.lstsq(design @ design.T, design @ shocks)[0]
    gain = normal_cost(whitened(shocks)) - normal_cost(whitened(shocks - sizes[:2] @ design[:2]))
    return sizes[:4] @ terms if gain > price else None
