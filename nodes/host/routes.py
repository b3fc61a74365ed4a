"""The routes behind the pool panel, and those that serve help pages and templates under any folder name."""

import asyncio
from pathlib import Path
from urllib.parse import quote

from aiohttp import web

from ...h3_core.pool.status import status
from .handle import stop_pool, warm_pool

PACK = Path(__file__).parents[2]


async def _status(request: web.Request) -> web.Response:
    pool = warm_pool()
    return web.json_response(status(pool) if pool else {"state": "stopped", "workers": []})


async def _stop(request: web.Request) -> web.Response:
    await asyncio.to_thread(stop_pool)
    return await _status(request)


async def _help(request: web.Request) -> web.StreamResponse:
    """The front end asks under the folder's name, but `web` is served under the project's, which is a safe one."""
    language = "zh" if request.match_info["language"].startswith("zh") else "en"
    page = PACK / "web" / "docs" / request.match_info["node"] / f"{language}.md"
    if not page.is_file():
        raise web.HTTPNotFound
    return web.Response(text=page.read_text(encoding="utf-8"), content_type="text/markdown")


async def _template(request: web.Request) -> web.StreamResponse:
    return web.FileResponse(PACK / "workflows" / request.match_info["file"])


def add_routes(routes: web.RouteTableDef) -> None:
    routes.get("/h3_pool/status")(_status)
    routes.post("/h3_pool/stop")(_stop)
    routes.get("/extensions/{folder}/docs/{node:H3Pool[A-Za-z]+}/{language}.md")(_help)
    if quote(PACK.name) != PACK.name:  # ComfyUI lists such a folder's templates, but cannot serve them
        folder = "".join(f"\\U{ord(letter):08x}" for letter in PACK.name)  # as a pattern
        routes.get(f"/workflow_templates/{{folder:{folder}}}/{{file:[a-z0-9_]+[.]json}}")(_template)
