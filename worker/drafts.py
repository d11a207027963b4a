"""Guesses a reply's next tokens from what followed the same words earlier. Touches no GPU, socket or clock."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul

import numpy as np

ORDERS = (8, 4, 2)  # the lengths of the runs that are indexed
MULTIPLIERS = [pow(0x9E3779B1, power + 1, 1 << 32) for power in range(max(ORDERS))]
INDEXED_AT_ONCE = 8192  # tokens of prompt in a step, so that no reply waits for a long one's index
LEAST_TABLE_BITS = 15
MOST_FOLLOWED = 64  # a longer run of unseen tokens is indexed as a prompt is

# How often the next guess is right, by the bit length of the match so far. Each reply then learns its own.
FIRST_HIT_RATES = (0.0, 0.0, 0.45, 0.7, 0.85, 0.92, 0.97)
LONGEST_MATCH = 1 << len(FIRST_HIT_RATES) - 2
LEARNING_RATE = 1 / 16
LEAST_CHANCE = 0.05

STEP_SIZES = (4, 8, 16, 32)  # tokens; they are few, so that the GPU's plans repeat
LEAST_GAIN = 1.1


class Drafter:
    """Every token tests the guess that would have been made for it, so learning what pays costs the GPU nothing."""

    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the prompt, to which the caller goes on adding."""
        self._tokens = tokens
        self._seen = self._skipped_to = len(tokens)
        self._indexed = max(ORDERS)
        bits = max(LEAST_TABLE_BITS, (4 * len(tokens)).bit_length())
        self._shift = 32 - bits
        self._table = np.zeros(1 << bits, np.uint32)  # by a run's hash, the position after it. It may be another's
        self._hit_rates = list(FIRST_HIT_RATES)
        self._source = 0  # of the next guess
        self._match = 0  # how many tokens before it equal the last ones

    @property
    def has_match(self) -> bool:
        return self._match > 0

    def chances(self, unknown: int, most: int) -> list[float]:
        """For each guess after the `unknown` next tokens, the chance that it and all before it are right."""
        self._catch_up()
        chances, chance = [], 1.0
        for match in range(self._match, self._match + unknown + most):
            chance *= self._hit_rates[_grade(match)]
            if chance < LEAST_CHANCE:
                break
            chances.append(chance)
        return chances[unknown:]

    def guesses(self, unknown: int, count: int) -> list[int]:
        period = self._seen - self._source  # a copy that reaches its own start repeats
        return [self._tokens[self._source + ahead % period] for ahead in range(unknown, unknown + count)]

    def _catch_up(self) -> None:
        if len(self._tokens) - self._seen > MOST_FOLLOWED:
            self._seen = self._skipped_to = len(self._tokens) - 1
            self._match = 0
        if self._seen < len(self._tokens) and self._indexed < self._skipped_to:
            self._index(min(self._indexed + INDEXED_AT_ONCE, self._skipped_to))
        while self._seen < len(self._tokens):
            if self._match:
                hit, grade = self._tokens[self._source] == self._tokens[self._seen], _grade(self._match)
                self._hit_rates[grade] += LEARNING_RATE * (hit - self._hit_rates[grade])
                self._source, self._match = self._source + 1, self._match + 1 if hit else 0
            self._seen += 1
            self._look_up()

    def _index(self, end: int) -> None:
        longest = max(ORDERS)
        tokens = np.array(self._tokens[self._indexed - longest : end], np.uint32)
        hashes = np.zeros(end - self._indexed, np.uint32)
        for order, multiplier in enumerate(MULTIPLIERS, 1):
            hashes += tokens[longest - order : -order] * np.uint32(multiplier)
            if order in ORDERS:
                self._table[hashes >> self._shift] = np.arange(self._indexed, end)
        self._indexed = end

    def _look_up(self) -> None:
        """Indexes the runs that end here, and follows the longest match that they had."""
        tokens, end, table = self._tokens, self._seen, self._table.data
        if end < max(ORDERS):
            return
        hashes = list(accumulate(map(mul, reversed(tokens[end - max(ORDERS) : end]), MULTIPLIERS)))
        for order in ORDERS:
            place = (hashes[order - 1] & 0xFFFFFFFF) >> self._shift
            source, table[place] = table[place], end
            if order > self._match and order <= source < end:
                match = 0
                while match < min(source, LONGEST_MATCH) and tokens[source - match - 1] == tokens[end - match - 1]:
                    match += 1
                if match >= order:
                    self._source, self._match = source, match


def _grade(match: int) -> int:
    return min(match, LONGEST_MATCH).bit_length()


def share_out(chances: Sequence[Sequence[float]], seconds: Callable[[int], float]) -> list[int]:
    """How many guesses of each sequence give the most tokens a second, if a step of so many tokens takes `seconds`."""
    sequences = len(chances)
    likeliest = sorted(((chance, owner) for owner, own in enumerate(chances) for chance in own), reverse=True)
    best_count, best_rate = 0, LEAST_GAIN * sequences / seconds(sequences)
    for size in STEP_SIZES:
        if 0 < (count := size - sequences) <= len(likeliest):
            rate = (sequences + sum(chance for chance, _ in likeliest[:count])) / seconds(size)
            if rate > best_rate:
                best_count, best_rate = count, rate
    owners = [owner for _, owner in likeliest[:best_count]]
    return [owners.count(owner) for owner in range(sequences)]
