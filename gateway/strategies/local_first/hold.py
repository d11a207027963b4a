"""Holds the start of a local reply until its scores show whether to keep it."""

from collections.abc import Callable

from minicpm_runtime.core.events import AnswerScores, Event, Failed, Finished
from minicpm_runtime.gateway.strategies.base import StreamValidator
from minicpm_runtime.protocols.reply import collect

UNSURE = "unsure"  # the code of the failure that hands a reply to the cloud; no caller ever sees it

# Takes a reply's scores and its text so far. Returns why the reply must not be kept, or None to keep it.
Objection = Callable[[AnswerScores, str], str | None]


class Hold:
    """Passes a reply on to `validator` only after its scores have raised no objection."""

    def __init__(self, validator: StreamValidator, objection: Objection) -> None:
        self._validator = validator
        self._objection = objection
        self._held: list[Event] | None = []  # None once the reply is kept

    def fresh(self) -> "Hold":
        """Returns the hold for a further sample. The first one has settled who answers, so this keeps any."""
        return Hold(self._validator.fresh(), lambda scores, text: None)

    def feed(self, batch: list[Event]) -> list[Event]:
        if self._held is None:
            return self._validator.feed(batch)
        if type(batch[-1]) is Failed:
            return batch[-1:]
        for index, event in enumerate(batch):
            if type(event) is AnswerScores:
                before = self._held + batch[:index]
                if reason := self._objection(event, collect(before).text):
                    return [Failed(502, UNSURE, reason)]
                self._held, released = None, before + batch[index + 1 :]
                return self._validator.feed(released) if released else []
        self._held += batch
        return [Failed(502, UNSURE, "the reply has no scores")] if type(batch[-1]) is Finished else []
