"""A baseline: an aiohttp handler that reads a request and answers 200. python -m benchmarks.empty PORT"""

import sys

import uvloop
from aiohttp import web


async def post_traces(request: web.Request) -> web.Response:
    await request.read()
    return web.Response(content_type="application/x-protobuf")


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/v1/traces", post_traces)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, print=None, loop=uvloop.new_event_loop())
