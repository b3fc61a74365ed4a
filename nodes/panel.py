"""The two routes behind the pool panel."""

import asyncio

from aiohttp import web

from ..h3_core.pool.status import status
from .handle import warm_pool


async def _status(request: web.Request) -> web.Response:
    pool = warm_pool()
    return web.json_response(status(pool) if pool else {"state": "stopped", "workers": []})


async def _stop(request: web.Request) -> web.Response:
    if pool := warm_pool():
        await asyncio.to_thread(pool.stop)
    return await _status(request)


def add_routes(routes: web.RouteTableDef) -> None:
    routes.get("/h3_pool/status")(_status)
    routes.post("/h3_pool/stop")(_stop)
