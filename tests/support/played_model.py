"""A model for the library that plays given events, including those that the real grammar makes impossible."""

import json
import threading

from minicpm_runtime import Session
from minicpm_runtime.core.events import Failed, Finished, TextDelta, ToolCallDelta, ToolCallStart, Usage

UNTIL_CANCELLED = object()


def says(text, reason="stop"):
    return [TextDelta(text), Finished(reason, Usage(10, 4, 3, 1))]


def calls(*invocations):
    events = []
    for index, (name, arguments) in enumerate(invocations):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        events += [ToolCallStart(f"call_{index}", name), ToolCallDelta(text)]
    return [*events, Finished("tool_calls", Usage(10, 4, 3, 1))]


def fails(error):
    return [Failed.from_error(error)]


class PlayedModel:
    def __init__(self, *replies):
        self.replies = list(replies)
        self.requests = []
        self.sessions = []

    def create_session(self):
        self.sessions.append(Session(self))
        return self.sessions[-1]

    def start(self, request, feed):
        self.requests.append(request)
        for event in self.replies.pop(0):
            if event is UNTIL_CANCELLED:
                threading.Thread(target=self._finish_when_cancelled, args=(feed,), daemon=True).start()
            else:
                feed.put(event)

    def _finish_when_cancelled(self, feed):
        feed.signal.wait()
        feed.put(Finished("cancelled", Usage(10, 4, 1, 0)))
