"""What aiohttp alone costs: `bare_proxy.py UPSTREAM PORT` passes bytes on, and checks and translates nothing."""

import asyncio
import sys

import aiohttp
import msgspec
import uvloop
from aiohttp import web


class Asked(msgspec.Struct):
    model: str


async def main(upstream, port):
    async def forward(request):
        body = await request.content.read()
        url = f"{upstream}/{msgspec.json.decode(body, type=Asked).model}/chat/completions"
        async with session.post(url, data=body) as reply:
            if reply.content.is_eof():
                return web.Response(body=await reply.read())
            response = web.StreamResponse()
            await response.prepare(request)
            async for piece in reply.content.iter_any():
                await response.write(piece)
            return response

    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar(), timeout=aiohttp.ClientTimeout()) as session:
        runner = web.ServerRunner(web.Server(forward, access_log=None))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], int(sys.argv[2])))
