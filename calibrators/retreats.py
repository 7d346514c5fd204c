"""Works out which layers to return to float, from the harm that each does and the work that each is."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

# An engine that keeps less of its multiply-adds in INT8 is not worth having.
LEAST_INT8_SHARE = 0.25
# Each float layer also costs a conversion on either side, counted as this share of the work.
_SWITCH_COST = 0.002
_LEVELS = np.geomspace(1, 1e-6, 120)


@dataclass(frozen=True)
class Retreat:
    layers: frozenset[str]
    harm_left: float
    """The share of the harm that stays."""


def retreats(harm: Mapping[str, float], shares: Mapping[str, float]) -> list[Retreat]:
    """From the cheapest to the most thorough. `shares` has each INT8 layer's share of all multiply-adds."""
    total = sum(harm.values()) or 1
    cost = {name: shares[name] + _SWITCH_COST for name in harm}
    ranked = sorted(harm, key=lambda name: -harm[name] / cost[name])
    affordable = sum(shares.values()) - LEAST_INT8_SHARE
    found = []
    for level in _LEVELS[1:]:
        chosen, left = list[str](), total
        for name in ranked:
            if left > level * total and sum(shares[n] for n in (*chosen, name)) <= affordable:
                chosen.append(name)
                left -= harm[name]
        for name in reversed(chosen[:-1]):  # the last one may have made earlier ones needless
            if left + harm[name] <= level * total:
                chosen.remove(name)
                left += harm[name]
        found.append(Retreat(frozenset(chosen), left / total))
    best: list[Retreat] = []
    for retreat in sorted(found, key=lambda retreat: (sum(cost[name] for name in retreat.layers), retreat.harm_left)):
        if retreat.layers and (not best or retreat.harm_left < best[-1].harm_left):
            best.append(retreat)
    return best
