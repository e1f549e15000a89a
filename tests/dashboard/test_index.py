import random
from typing import NamedTuple

import pytest

from broker.dashboard.queries import index


class Entry(NamedTuple):
    words: str


@pytest.mark.parametrize("seed", range(10))
def test_the_index_agrees_with_a_sorted_list(seed, monkeypatch):
    monkeypatch.setattr(index, "RUN_LENGTH", 3)
    chance = random.Random(seed)
    unused = [Entry(str(number)) for number in chance.sample(range(1000), 400)]
    plain = sorted(unused.pop() for _ in range(seed * 3))
    indexed = index.Index(plain)
    for step in range(300):
        if plain and chance.random() < (0.3 if step < 150 else 0.8):
            indexed.remove(plain.pop(chance.randrange(len(plain))))
        else:
            indexed.add(new := unused.pop())
            plain = sorted([*plain, new])
        term = str(chance.randrange(100))
        assert list(indexed) == plain
        assert indexed.containing(term) == [entry for entry in plain if term in entry.words]
