"""Speculative decoding by prompt lookup: draft tokens are copied from after an earlier match of the last n-gram."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul

import numpy as np

NGRAM_SIZES = (8, 4, 2)
MULTIPLIERS = [pow(0x9E3779B1, power + 1, 1 << 32) for power in range(max(NGRAM_SIZES))]
INDEXED_AT_ONCE = 8192  # tokens of prompt in a step, so that no reply waits for a long one's index
MIN_TABLE_BITS = 15
MAX_CATCH_UP = 64  # more new tokens than this are indexed in bulk, as a prompt is

# How often the next draft token is right, by the bit length of the match so far. Each reply then learns its own.
INITIAL_HIT_RATES = (0.0, 0.0, 0.45, 0.7, 0.85, 0.92, 0.97)
LONGEST_MATCH = 1 << len(INITIAL_HIT_RATES) - 2
LEARNING_RATE = 1 / 16
MIN_ACCEPTANCE = 0.05

STEP_SIZES = (4, 8, 16, 32)  # in tokens; there are few sizes, so that the GPU's commands repeat
MIN_SPEEDUP = 1.1


class NgramProposer:
    """Proposes draft tokens for `tokens`, a list that starts as the prompt and that the caller appends to.

    Each new token is compared with what would have been proposed for it, so hit rates are learnt with no GPU work.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._seen = self._skipped_to = len(tokens)
        self._indexed = max(NGRAM_SIZES)
        bits = max(MIN_TABLE_BITS, (4 * len(tokens)).bit_length())
        self._shift = 32 - bits
        self._table = np.zeros(1 << bits, np.uint32)  # the position after each n-gram, by a hash that may collide
        self._hit_rates = list(INITIAL_HIT_RATES)
        self._source = 0  # the position that the next draft token is copied from
        self._match = 0  # how many tokens before it equal the last ones

    @property
    def has_match(self) -> bool:
        return self._match > 0

    def acceptance_probabilities(self, pending: int, max_tokens: int) -> list[float]:
        """Returns, for each draft token after the `pending` next tokens, the probability that it is accepted."""
        self._catch_up()
        probabilities, probability = [], 1.0
        for match in range(self._match, self._match + pending + max_tokens):
            probability *= self._hit_rates[_bucket(match)]
            if probability < MIN_ACCEPTANCE:
                break
            probabilities.append(probability)
        return probabilities[pending:]

    def propose(self, pending: int, count: int) -> list[int]:
        """Returns `count` draft tokens to follow the `pending` tokens that are still on the GPU."""
        period = self._seen - self._source  # a copy that reaches its own start repeats
        return [self._tokens[self._source + ahead % period] for ahead in range(pending, pending + count)]

    def _catch_up(self) -> None:
        """Follows the tokens added since the last call, and indexes a part of the prompt."""
        if len(self._tokens) - self._seen > MAX_CATCH_UP:
            self._seen = self._skipped_to = len(self._tokens) - 1
            self._match = 0
        if self._seen < len(self._tokens) and self._indexed < self._skipped_to:
            self._index(min(self._indexed + INDEXED_AT_ONCE, self._skipped_to))
        while self._seen < len(self._tokens):
            if self._match:
                hit, bucket = self._tokens[self._source] == self._tokens[self._seen], _bucket(self._match)
                self._hit_rates[bucket] += LEARNING_RATE * (hit - self._hit_rates[bucket])
                self._source, self._match = self._source + 1, self._match + 1 if hit else 0
            self._seen += 1
            self._look_up()

    def _index(self, end: int) -> None:
        longest = max(NGRAM_SIZES)
        tokens = np.array(self._tokens[self._indexed - longest : end], np.uint32)
        hashes = np.zeros(end - self._indexed, np.uint32)
        for size, multiplier in enumerate(MULTIPLIERS, 1):
            hashes += tokens[longest - size : -size] * np.uint32(multiplier)
            if size in NGRAM_SIZES:
                self._table[hashes >> self._shift] = np.arange(self._indexed, end)
        self._indexed = end

    def _look_up(self) -> None:
        """Indexes the n-grams that end at the last token, and follows their longest earlier match."""
        tokens, end, table = self._tokens, self._seen, self._table.data
        if end < max(NGRAM_SIZES):
            return
        hashes = list(accumulate(map(mul, reversed(tokens[end - max(NGRAM_SIZES) : end]), MULTIPLIERS)))
        for size in NGRAM_SIZES:
            entry = (hashes[size - 1] & 0xFFFFFFFF) >> self._shift
            source, table[entry] = table[entry], end
            if size > self._match and size <= source < end:
                match = 0
                while match < min(source, LONGEST_MATCH) and tokens[source - match - 1] == tokens[end - match - 1]:
                    match += 1
                if match >= size:
                    self._source, self._match = source, match


def _bucket(match: int) -> int:
    return min(match, LONGEST_MATCH).bit_length()


def allocate_draft_budget(
    probabilities: Sequence[Sequence[float]], seconds: Callable[[int], float], max_tokens: int = max(STEP_SIZES)
) -> list[int]:
    """Returns how many draft tokens each sequence gets, for the most expected tokens a second.

    `seconds` gives the time of a step from its number of tokens. `max_tokens` limits the draft tokens in all.
    """
    sequences = len(probabilities)
    likeliest = sorted(
        ((probability, owner) for owner, own in enumerate(probabilities) for probability in own), reverse=True
    )
    best_count, best_rate = 0, MIN_SPEEDUP * sequences / seconds(sequences)
    for size in STEP_SIZES:
        if 0 < (count := size - sequences) <= min(len(likeliest), max_tokens):
            rate = (sequences + sum(probability for probability, _ in likeliest[:count])) / seconds(size)
            if rate > best_rate:
                best_count, best_rate = count, rate
    owners = [owner for _, owner in likeliest[:best_count]]
    return [owners.count(owner) for owner in range(sequences)]
