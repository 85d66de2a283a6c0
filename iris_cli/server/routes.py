"""The routes: OpenAI's under /v1, and our own under /iris."""

import base64
import io
import json
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from PIL import Image
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from iris_cli import request as image
from iris_cli.errors import UsageError
from iris_cli.events import Notice, Preview
from iris_cli.images import formats
from iris_cli.model_settings import ModelSettings
from iris_cli.request import MAX_INPUTS, InputFile, nth_seed
from iris_cli.result import Result
from iris_cli.server import openai
from iris_cli.server.job_queue import JobQueue, file_name
from iris_cli.server.middleware import explain, reply
from iris_cli.server.protocol import shown
from iris_cli.version import __version__


def routes(queue: JobQueue, setup: ModelSettings, notices: list[Notice]) -> FastAPI:
    app, origin = FastAPI(openapi_url=None, redirect_slashes=False), queue.pipeline.origin
    model = {"id": origin.model, "object": "model", "created": int(time.time()), "owned_by": "iris"}
    about = {"iris": __version__, "origin": origin._asdict(), **shown(setup)}

    @app.exception_handler(HTTPException)
    @app.exception_handler(Exception)
    async def leave_to_the_middleware(request: Request, error: Exception) -> Response:
        raise error

    @app.get("/v1/models")
    async def models() -> Response:
        return reply({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        openai.check_model(name, origin.model)
        return reply(model)

    @app.post("/v1/images/generations")
    async def generations(request: Request) -> Response:
        return await _fill(queue, openai.read(read_json(await request.body()), origin.model))

    @app.post("/v1/images/edits")
    async def edits(request: Request) -> Response:
        fields, images, mask = await _read_form(request)
        order = openai.read(fields, origin.model)
        order.wire_request.update(await queue.aside(openai.pictures, images, mask, "strength" in fields))
        return await _fill(queue, order)

    @app.get("/iris")
    async def describe_server() -> Response:
        return reply(about | {"notices": [asdict(notice) for notice in notices]})

    @app.post("/iris/resolve")
    async def resolve(request: Request) -> Response:
        return reply(
            await queue.aside(queue.describe, queue.accept(read_json(await request.body()), Path("image.png")))
        )

    @app.post("/iris/generate")
    async def generate(request: Request) -> Response:
        wire_request, exits = read_json(await request.body()), request.state.exits
        file = file_name(wire_request.pop("format", None), ("png", "jpeg", "webp", "ppm"), "format")
        if not isinstance(previews := wire_request.pop("previews", False), bool):
            raise UsageError("previews must be true or false")
        events = _stream(queue, queue.accept(wire_request, file), exits, file, previews)
        return StreamingResponse((f"{json.dumps(event)}\n" async for event in events), media_type="application/jsonl")

    return app


def read_json(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise UsageError('the body isn\'t a JSON object; send one such as {"prompt": "a cat"}')
    return fields


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise UsageError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0][:40]!r} is given twice; keep one")
    return fields


async def _read_form(request: Request) -> tuple[dict[str, str], list[InputFile], InputFile | None]:
    fields, images, mask = {}, [], None
    async with request.form(max_files=MAX_INPUTS + 1, max_fields=32) as form:
        for name, value in form.multi_items():
            if name in fields or (name == "mask" and mask):
                raise UsageError(f"{name[:40]} is given twice; keep one")
            if isinstance(value, str) == (name in ("image", "image[]", "mask")):
                raise UsageError(f"{name[:40]} is of the wrong kind; upload image and mask as files, and nothing else")
            if isinstance(value, str):
                fields[name] = value
            elif name == "mask":
                mask = InputFile(value.filename or f"the {name}", await value.read())
            else:
                images.append(InputFile(value.filename or f"the {name}", await value.read()))
    if not images:
        raise UsageError("there is no image to edit; upload one as the field image of a multipart form")
    return fields, images, mask


async def _fill(queue: JobQueue, order: openai.Order) -> Response:
    """Each of an order's images queues on its own, so that others get their turn in between."""
    request, images = queue.accept(order.wire_request, order.file), []
    notices: dict[str, None] = {}
    for _ in range(order.n):
        with ExitStack() as job:
            async for event in queue.draw(request, job):
                if isinstance(event, Notice) and event.topic not in ("server", "plan"):
                    notices[event.text] = None
        assert isinstance(event, Result) and event.request.seed is not None
        images.append({"b64_json": await queue.aside(_file, event, order.file), "seed": event.request.seed})
        request = replace(request, seed=nth_seed(event.request.seed, 1))
    return reply({"created": int(time.time()), "data": images, "notices": list(notices)})


async def _stream(
    queue: JobQueue, request: image.Request, exits: ExitStack, file: Path, previews: bool
) -> AsyncIterator[dict[str, Any]]:
    try:
        async for event in queue.draw(request, exits, previews):
            if isinstance(event, Result):
                times = {"seconds": event.seconds, "step_seconds": event.step_seconds}
                yield {"event": "result", "metadata": event.metadata, **times}
                yield {"event": "image", "data": await queue.aside(_file, event, file)}
            elif isinstance(event, Preview):
                yield {"event": "preview", "step": event.step, "data": await queue.aside(_preview, event.image)}
            else:
                yield {"event": type(event).__name__.lower(), **asdict(event)}
    except Exception as error:  # the status line has gone out
        body, status = explain(error)
        yield {"event": "error", "status": status, **body}


def _file(result: Result, file: Path) -> str:
    return base64.b64encode(formats.encode(result.image, result.metadata, file, result.request.metadata)).decode()


def _preview(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return base64.b64encode(buffer.getvalue()).decode()
