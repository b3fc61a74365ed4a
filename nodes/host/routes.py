"""The routes behind the panel and the menu, and those that serve help pages and templates under any folder name."""

import asyncio
from dataclasses import asdict
from pathlib import Path
from urllib.parse import quote

from aiohttp import web

from ...h3_core.errors import H3Error
from ...h3_core.pool.status import status
from ...h3_core.workflows.switch import switch_loaders
from . import prompts
from .handle import stop_pool, warm_pool

PACK = Path(__file__).parents[2]


async def _status(request: web.Request) -> web.Response:
    pool = warm_pool()
    state = status(pool) if pool else {"state": "stopped", "workers": []}
    return web.json_response(state | {"outcome": prompts.latest_outcome()})


async def _stop(request: web.Request) -> web.Response:
    """Stop the workers, and end the prompt that uses them, whose next node would otherwise start them again."""
    prompt = prompts.running_prompt()
    pool = warm_pool()
    waits_for_pool = pool is not None and pool.activity.progress is not None
    if prompt and not waits_for_pool:
        prompts.cancel(prompt)
    await asyncio.to_thread(stop_pool)
    if prompt and waits_for_pool:  # stopping has ended it with that reason, unless its stage finished just before
        prompts.cancel(prompt)
    return await _status(request)


async def _convert(request: web.Request) -> web.Response:
    """Switch the loaders of the workflow in the body, as `h3-pool convert` does. `?back` switches them back."""
    try:
        workflow = await request.json()
    except ValueError as error:
        return web.json_response({"error": f"The body is not JSON: {error}. Send a workflow."}, status=400)
    try:
        return web.json_response(asdict(switch_loaders(workflow, back="back" in request.query)))
    except H3Error as error:
        return web.json_response({"error": str(error)}, status=400)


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
    routes.post("/h3_pool/convert")(_convert)
    routes.get("/extensions/{folder}/docs/{node:H3Pool[A-Za-z]+}/{language}.md")(_help)
    # If the folder's name needs quoting in a URL, ComfyUI lists its templates but cannot serve them.
    if quote(PACK.name) != PACK.name:
        folder_pattern = "".join(f"\\U{ord(letter):08x}" for letter in PACK.name)  # a regex for exactly that name
        routes.get(f"/workflow_templates/{{folder:{folder_pattern}}}/{{file:[a-z0-9_]+[.](?:json|jpg)}}")(_template)
