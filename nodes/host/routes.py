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
    """Serve a node's help page.

    The front end asks for it under the name of the pack's folder. ComfyUI serves `web` only under the project's name,
    which unlike the folder's is always safe in a URL.
    """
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
    # If the folder's name needs quoting in a URL, ComfyUI lists its templates but cannot serve them.
    if quote(PACK.name) != PACK.name:
        folder_pattern = "".join(f"\\U{ord(letter):08x}" for letter in PACK.name)  # a regex for exactly that name
        routes.get(f"/workflow_templates/{{folder:{folder_pattern}}}/{{file:[a-z0-9_]+[.]json}}")(_template)
