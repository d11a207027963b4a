"""Compiles grammars with llguidance, and matches tokens against them."""

import re
import threading
from collections.abc import Collection
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.formats.tokenizer import Tokenizer
from minicpm_runtime.worker.chat.lark import LIMITS, explain_error
from minicpm_runtime.worker.job import TokenMask

_LONGEST_TOKEN = 1023  # bytes; llguidance panics at a longer one, so no grammar allows it


class GrammarMatcher:
    """One reply's position in a grammar. It says which tokens may come next, and which must."""

    def __init__(self, matcher: LLMatcher, compiler: "GrammarCompiler") -> None:
        self._matcher = matcher
        self._compiler = compiler

    @property
    def is_accepting(self) -> bool:
        """Whether the output so far is complete, so that the reply may end here."""
        return self._matcher.is_accepting()

    @property
    def is_terminated(self) -> bool:
        self._raise_on_error()
        return self._matcher.is_stopped()

    def accept(self, token: int) -> bool:
        """Consumes a token if the grammar allows it, and says whether it did."""
        accepted = self._matcher.try_consume_tokens([token]) == 1
        self._raise_on_error()
        return accepted

    def rollback(self) -> None:
        self._matcher.rollback(1)

    def forced_bytes(self) -> bytes:
        return self._matcher.compute_ff_bytes()

    def allows_any(self, characters: str) -> bool:
        return any(self._matcher.validate_tokens(self._compiler.tokenizer().greedy_tokenize(c)) for c in characters)

    def accept_text(self, text: str) -> bool:
        self._raise_on_error()
        tokens = self._compiler.tokenizer().greedy_tokenize(text)
        return self._matcher.validate_tokens(tokens) == len(tokens) and self._matcher.consume_tokens(tokens)

    def consume_forced_tokens(self, limit: int) -> list[int]:
        forced = self._matcher.compute_ff_tokens()[:limit]
        if forced:
            self._matcher.consume_tokens(forced)
        return forced

    def mask(self, *also: int) -> TokenMask:
        """Returns the bitmask of allowed tokens, which also allows those in `also`."""
        words = (self._compiler.tokenizer().vocab_size + 31) // 32
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[:words].copy()
        self._raise_on_error()
        for token in (*also, *(self._compiler.stop_ids if self.is_accepting else ())):
            mask[token // 32] |= np.uint32(1 << token % 32)
        return mask

    def _raise_on_error(self) -> None:
        if self._matcher.is_stopped() and (self._matcher.is_error() or not self.is_accepting):
            self._compiler.clear_cache()
            reason = explain_error(self._matcher.get_error()) or "no value fits it"
            raise InvalidRequestError(f"The schema cannot be enforced: {reason}.")


class GrammarCompiler:
    """Compiles grammars for one vocabulary. It caches the latest, since agents send the same tools every turn."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int], tags: Collection[str]) -> None:
        self._vocabulary = tokenizer
        self.stop_ids = stop_ids
        self._tags = tags
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compiled = lru_cache(maxsize=16)(self._compile)

    def new_matcher(self, grammar: str) -> GrammarMatcher:
        return GrammarMatcher(self._compiled(grammar).deep_copy(), self)

    def compile(self, grammar: str) -> None:
        """Compiles a grammar into the cache. Safe from any thread."""
        self._compiled(grammar)

    def clear_cache(self) -> None:
        """Drops the compiled grammars after an error, since copies of a matcher share its possibly exhausted lexer."""
        self._compiled.cache_clear()

    def tokenizer(self) -> LLTokenizer:
        """Returns llguidance's view of the vocabulary, which is built on first use."""
        with self._lock:
            if self._tokenizer is None:
                view = _GrammarVocabulary(self._vocabulary, min(self.stop_ids), self._tags)
                self._tokenizer = LLTokenizer(TokenizerWrapper(view))
                view.tokens.clear()  # llguidance has made its own copy
            return self._tokenizer

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self.tokenizer(), grammar, log_level=0, limits=LIMITS)


class _GrammarVocabulary:
    """The vocabulary as llguidance sees it: tool call tags are ordinary text, and other control tokens are barred."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, eos: int, tags: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._tags = {tag: tokenizer.controls[tag] for tag in tags if tag in tokenizer.controls}
        self._tag_pattern = re.compile(f"({'|'.join(map(re.escape, self._tags)) or '(?!)'})")
        self.eos_token_id = eos
        pieces = map(tokenizer.piece, range(tokenizer.size))
        self.tokens = [piece if len(piece) <= _LONGEST_TOKEN else b"" for piece in pieces]
        self.special_token_ids = sorted({eos, *tokenizer.controls.values()} - set(self._tags.values()))

    def __call__(self, text: bytes) -> list[int]:
        tokens = []
        for part in filter(None, self._tag_pattern.split(text.decode())):
            tokens += [self._tags[part]] if part in self._tags else self._tokenizer.encode(part)
        return tokens
