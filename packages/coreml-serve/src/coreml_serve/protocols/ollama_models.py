"""Ollama's routes that list, describe and fetch models."""

import sys
import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from starlette.responses import PlainTextResponse, Response

from coreml_serve.core.catalog import Model
from coreml_serve.errors import RequestError
from coreml_serve.jobs import Load
from coreml_serve.protocols.bodies import Body, String
from coreml_serve.protocols.exchange import LINES, Exchange, Json, json_response, route, streamed
from coreml_serve.protocols.ollama import error_body, sampling_of

_VERSION = "0.24.0"  # of the Ollama whose protocol this is. Clients compare it with a minimum.
_FOR_EVER = 100 * 365 * 24 * 3600  # `ollama ps` prints Forever from 20 years up


class _Request(Body):
    model: String = ""
    name: String = ""
    stream: bool = True

    @property
    def wanted(self) -> str:
        """The `ollama` command sends `name`, and an empty `model`."""
        if not (self.model or self.name):
            raise RequestError("expected a value, found nothing.", "model")
        return self.model or self.name


async def _root(_: Exchange) -> Response:
    return PlainTextResponse("Ollama is running")


async def _version(_: Exchange) -> Response:
    return json_response({"version": _VERSION})


async def _tags(exchange: Exchange) -> Response:
    """A client offers each of these for chat, so speech models are left out."""
    models = exchange.service.catalog.able("completion")
    return json_response({"models": [_listed(model) | _shown(model) for model in models]})


async def _ps(exchange: Exchange) -> Response:
    """A model with a second worker is listed twice. `compute_units` tells the two apart."""
    models = [
        _listed(model)
        | {
            "details": _shown(model)["details"],
            "expires_at": _time(time.time() + min(seconds, _FOR_EVER)),
            "size_vram": model.size if _is_accelerated(load) else 0,
            "compute_units": load.options["compute_units"],
            "context_length": model.description.context,
        }
        for model, load, seconds in exchange.service.pool.loaded()
    ]
    return json_response({"models": models})


async def _show(exchange: Exchange) -> Response:
    model = exchange.service.catalog.find(exchange.read(_Request).wanted)
    about, family = model.description, model.description.architecture
    sizes = {f"{family}.context_length": about.context, f"{family}.embedding_length": about.width}
    lines = (f"{name} {value}" for name, value in sampling_of(model).items())
    return json_response(
        _shown(model)
        | {
            "model_info": {"general.architecture": family} | {k: v for k, v in sizes.items() if v},
            "parameters": "\n".join(lines).replace("repetition_penalty", "repeat_penalty"),
            "license": model.license,
            "template": "",  # clients would take it for Go's language
        }
    )


async def _pull(exchange: Exchange) -> Response:
    async def frames() -> AsyncIterator[Json]:
        yield {"status": "pulling manifest"}
        await catalog.pull(name)
        yield {"status": "success"}

    request = exchange.read(_Request)
    catalog, name = exchange.service.catalog, request.wanted
    if not exchange.service.allow_pull:
        served = ", ".join(model.name for model in catalog)
        message = f"This server pulls only if started with --allow-pull. It has: {served}."
        raise RequestError(message, status=403, code="pull_disabled")
    if request.stream:
        return streamed(frames(), error_body, LINES)
    await catalog.pull(name)
    return json_response({"status": "success"})


def _listed(model: Model) -> Json:
    name = model.name if ":" in model.name else f"{model.name}:latest"
    return {"name": name, "model": name, "size": model.size, "digest": model.digest}


def _shown(model: Model) -> Json:
    family = model.description.architecture
    details = {
        "parent_model": "",
        "format": "coreml",
        "family": family,
        "families": [family],
        "parameter_size": "",
        "quantization_level": "F16" if model.compression == "none" else model.compression,
    }
    capabilities = model.description.capabilities
    return {"modified_at": _time(model.modified), "details": details, "capabilities": capabilities}


def _is_accelerated(load: Load) -> bool:
    """What Core ML was allowed, not what it chose. Ollama calls anything but the CPU a GPU."""
    options = load.options
    on_core_ml = sys.platform == "darwin" and options["engine"] in ("auto", "coreml")
    return on_core_ml and options["compute_units"] != {"*": "cpuOnly"}


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


ROUTES = [
    route("/", _root),
    route("/api/version", _version),
    route("/api/tags", _tags),
    route("/api/ps", _ps),
    route("/api/show", _show, "POST"),
    route("/api/pull", _pull, "POST"),
]
