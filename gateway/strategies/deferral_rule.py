"""The deferral rule that `calibrate` fits for one model file: its signals, its verdict and its stored form."""

import math
from pathlib import Path
from statistics import fmean
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.core.events import AnswerScores
from minicpm_runtime.core.home import home, write_atomically
from minicpm_runtime.gateway.settings import Fraction

RULE_VERSION = 1  # of the file, and of the meaning of each signal
HOLD_TOKENS = 32
SURPRISE_FLOOR = 0.02  # in nats; keeps the logarithm finite for a reply that the model is certain of


class Signals(Struct, frozen=True):
    """What is known about a reply by the end of its hold. A rule has one weight for each of these."""

    rating: float  # the classifier's probability that the request is simple
    surprise: float  # the logarithm of the mean negative log-probability
    min_logprob: float
    reasoning_logprob: float
    complete: float
    echo: float  # 1 if the reply only repeats the end of the prompt, which a small model does with great confidence

    @classmethod
    def measure(cls, prompt: str, rating: float, scores: AnswerScores, text: str) -> "Signals":
        logprobs = scores.logprobs or [0.0]  # a grammar may have forced every token
        said = text.strip().rstrip(".")
        return cls(
            rating=rating,
            surprise=math.log(SURPRISE_FLOOR + abs(fmean(logprobs))),
            min_logprob=min(logprobs),
            reasoning_logprob=scores.reasoning_logprob,
            complete=float(scores.complete),
            echo=float(bool(said) and prompt.strip().rstrip(".").endswith(said)),
        )


class Rule(Struct, frozen=True):
    """A logistic regression that gives the probability that a reply is right, and the limits for keeping one."""

    weights: Signals
    bias: float
    threshold: Fraction  # a reply is kept if its confidence is above this
    min_rating: Fraction  # a request that is rated below this is not tried
    hold_tokens: Annotated[int, Meta(ge=1)] = HOLD_TOKENS

    def confidence(self, signals: Signals) -> float:
        pairs = zip(msgspec.structs.astuple(self.weights), msgspec.structs.astuple(signals), strict=True)
        log_odds = self.bias + sum(weight * signal for weight, signal in pairs)
        return (1 + math.tanh(log_odds / 2)) / 2  # the logistic function, in a form that cannot overflow


class _Versioned(Struct):
    version: int


class _RuleFile(_Versioned):
    model: str  # this and the next are for a person who reads the file
    max_loss_points: float
    rule: Rule


def rule_path(digest: str) -> Path:
    return home() / "calibration" / f"{digest}.json"


def read_rule(digest: str) -> Rule | None:
    """Returns the rule for the model file with this SHA-256, if it has one. Raises if the rule cannot be used."""
    path = rule_path(digest)
    try:
        data = path.read_bytes()
        if msgspec.json.decode(data, type=_Versioned).version > RULE_VERSION:
            raise ConfigError(f"{path} was written by a newer release. Upgrade minicpm-runtime, or calibrate again.")
        return msgspec.json.decode(data, type=_RuleFile).rule
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read ({error}). Run: minicpm-runtime calibrate") from error


def write_rule(digest: str, model: str, max_loss_points: float, rule: Rule) -> Path:
    path = rule_path(digest)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    stored = _RuleFile(RULE_VERSION, model, max_loss_points, rule)
    write_atomically(path, msgspec.json.format(msgspec.json.encode(stored)))
    return path
