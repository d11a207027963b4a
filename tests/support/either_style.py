"""Reads a turn or run in either of the library's two styles. `on_event` returns True to break out of the loop."""

import asyncio


class Blocking:
    def read(self, stream, on_event=lambda event: False):
        events = []
        for event in stream:
            events.append(event)
            if on_event(event) is True:
                break
        return events

    def result(self, stream):
        return stream.result()


class Awaiting:
    def read(self, stream, on_event=lambda event: False):
        async def read():
            events = []
            async for event in stream:
                events.append(event)
                if on_event(event) is True:
                    break
            return events

        return asyncio.run(read())

    def result(self, stream):
        async def result():
            return await stream

        return asyncio.run(result())
