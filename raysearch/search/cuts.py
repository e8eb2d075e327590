"""Where to cut a pipeline whose layers differ in cost, so that it matters which of them a stage has."""

import numpy as np

from raysearch.job.layouts import Floats, Ints


def cheapest_path(prices: Floats) -> Ints:
    """The cuts that make the slowest chunk fastest, and among those the chunks most even.

    `prices[chunk, a, b]` is a chunk's time from the a-th choice of its start to the b-th of its end. Returns
    the choice for each of the chunks + 1 cuts.
    """
    slowest = np.zeros(prices.shape[1])
    for own in prices:
        slowest = np.maximum(slowest[:, None], own).min(0)
    squares, came_from = np.zeros(prices.shape[1]), []
    for own in np.where(prices <= slowest.min(), prices**2, np.inf):
        totals = squares[:, None] + own
        squares = totals.min(0)
        came_from.append(totals.argmin(0))
    path = [squares.argmin()]
    for choices in reversed(came_from):
        path.append(choices[path[-1]])
    return np.array(path[::-1])


def even_cuts(before_s: Floats, ends_s: tuple[float, float], chunks: int) -> Ints:
    """The layers before each cut, from 0 to all. No chunk is empty.

    `before_s` is the time of the first n layers, and `ends_s` what the first and the last chunk add.
    """
    before_s = before_s.copy()
    before_s[0], before_s[-1] = before_s[0] - ends_s[0], before_s[-1] + ends_s[1]
    place = np.arange(len(before_s))
    prices = np.where(place > place[:, None], before_s - before_s[:, None], np.inf)[None].repeat(chunks, 0)
    prices[0, 1:] = prices[-1, :, :-1] = np.inf
    return cheapest_path(prices)
