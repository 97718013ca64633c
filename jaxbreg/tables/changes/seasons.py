"""A season, as the waves that stand out of a column's spectrum."""

import numpy as np

from jaxbreg.tables.changes.cleaning import clipped
from jaxbreg.tables.changes.levels import steps_of, without_levels
from jaxbreg.tables.changes.memory import TINY, drift_cost, normal_cost, whitened

FEWEST_CYCLES, MOST_WAVES = 2.5, 24
PADDING = 4  # frequencies tried for each row, at least
FIRST_PRICE, LATER_PRICE = 7.0, 3.0  # nats for a wave, beyond the log of the number of rows
STEP_PRICE = 3.5  # nats, for each step that competes with a season
LONG_LEVEL = 12  # rows
SQUARE = 0.87  # A square wave explains 0.81 of a sine's variance.


def season(values: np.ndarray, shortest: int, threshold: float) -> np.ndarray:
    """The sum of the waves, less those that only trace long levels, which are segments."""
    every, quick, prices = np.zeros(len(values)), np.zeros(len(values)), np.zeros(3)
    for _ in range(MOST_WAVES):
        price = np.log(len(values)) + (LATER_PRICE if prices.any() else FIRST_PRICE)
        if (wave := _strongest_wave(values - every, price)) is None:
            break
        is_quick = not _is_slow(wave)
        every, quick = every + wave, quick + is_quick * wave
        prices += 0, is_quick * price, price
        square = np.sign(every - (every.max() + every.min()) / 2)
        if _is_slow(square) and np.corrcoef(square, every)[0, 1] ** 2 > SQUARE:
            return 0 * every
    if prices[1] == prices[2]:
        return every

    def cost(values: np.ndarray) -> float:
        (ends,) = steps_of(values[None], shortest, threshold)
        left, paid = without_levels(values, ends, STEP_PRICE)
        return min(drift_cost(values), drift_cost(left) + paid)

    # Small steps at even intervals make waves too, so slow ones must beat them.
    choices = dict(zip(prices, [0 * every, quick, every], strict=True))
    return choices[min(choices, key=lambda paid: paid + cost(values - choices[paid]))]


def _is_slow(wave: np.ndarray) -> bool:
    return bool(0 < np.count_nonzero(np.diff(wave > 0)) < len(wave) / LONG_LEVEL)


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
    sizes = np.linalg.lstsq(design @ design.T, design @ shocks, rcond=1e-6)[0]
    gain = normal_cost(whitened(shocks)) - normal_cost(whitened(shocks - sizes[:2] @ design[:2]))
    return sizes[:4] @ terms if gain > price else None
