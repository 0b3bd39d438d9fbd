"""What handlers find in the application."""

from aiohttp import web

from spanwatch.streams.host import Host

HOST = web.AppKey("host", Host)
