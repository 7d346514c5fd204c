"""Splits a graph's nodes into the fewest groups that can run one after another."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def alternate(sources: Mapping[Node, Collection[Node]], slow: Collection[Node]) -> list[list[Node]]:
    """Groups of only slow or only other nodes. `sources` is in running order and says what each node reads."""
    # Slow nodes take even levels and the others odd ones, each as early as it can.
    level: dict[Node, int] = {}
    for node, read in sources.items():
        earliest = max((level[source] for source in read), default=0)
        level[node] = earliest + (earliest + (node not in slow)) % 2
    # Then slow nodes wait until they are needed, which spares a group in front that nothing waits for.
    last_slow = max((level[node] for node in sources if node in slow), default=0)
    needed_at: dict[Node, int] = {}
    for node in reversed(list(sources)):
        if node in slow:
            level[node] = min(needed_at.get(node, last_slow), last_slow) // 2 * 2
        for source in sources[node]:
            needed_at[source] = min(needed_at.get(source, level[node]), level[node])
    return [[node for node in sources if level[node] == wanted] for wanted in sorted(set(level.values()))]


def first_failing(nodes: Sequence[Node], works: Callable[[Sequence[Node]], bool]) -> Node:
    """By bisection, a node that makes those before it stop working. All of `nodes` together must fail."""
    good, bad = 0, len(nodes)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if works(nodes[:middle]) else (good, middle)
    return nodes[bad - 1]
