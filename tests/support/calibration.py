"""Rules and scores for tests of calibrated routes."""

from msgspec.structs import replace

from minicpm_runtime.core.events import AnswerScores
from minicpm_runtime.gateway.strategies.deferral_rule import Rule
from minicpm_runtime.runtime.calibration.fit import KEEP_NOTHING

ZEROS = KEEP_NOTHING.weights
# Keeps a reply whose lowest log-probability is above -1, unless the request is rated below 0.2.
RULE = Rule(replace(ZEROS, min_logprob=2), bias=2, threshold=0.5, min_rating=0.2)
SURE, UNSURE = AnswerScores([-0.1, -0.1], 0, False), AnswerScores([-2, -1], 0, False)
