"""Reads JSON bodies whatever their Content-Type, since `curl -d` labels them as forms."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Any]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def handle_as_json(request: Request) -> Response:
            others = [(name, value) for name, value in request.scope["headers"] if name != b"content-type"]
            request.scope["headers"] = [*others, (b"content-type", b"application/json")]
            return await handle(Request(request.scope, request.receive))

        return handle if self.body_field is None else handle_as_json


def documented(media_type: str, body: type[BaseModel] | None = None) -> dict[str, Any]:
    """The OpenAPI entry for a body that a route reads by itself."""
    schema: dict[str, Any] = body.model_json_schema() if body else {"type": "string", "format": "binary"}
    definitions = schema.pop("$defs", {})

    def inlined(node: Any) -> Any:
        if isinstance(node, dict):
            own = {key: inlined(value) for key, value in node.items() if key != "$ref"}
            return inlined(definitions[node["$ref"].rpartition("/")[2]]) | own if "$ref" in node else own
        return list(map(inlined, node)) if isinstance(node, list) else node

    return {"requestBody": {"required": True, "content": {media_type: {"schema": inlined(schema)}}}}
