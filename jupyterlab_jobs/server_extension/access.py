"""Jupyter's authorizer, for where its decorator does not fit."""

from __future__ import annotations

from jupyter_core.utils import ensure_async
from jupyter_server.base.handlers import JupyterHandler
from tornado import web


async def require(handler: JupyterHandler, action: str, resource: str) -> None:
    allowed = handler.authorizer.is_authorized(handler, handler.current_user, action, resource)
    if not await ensure_async(allowed):
        raise web.HTTPError(403)
