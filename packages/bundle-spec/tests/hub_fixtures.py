"""The loopback Hub as a fixture, which a test talks to in the real one's place."""

from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http, _xet
from loopback_hub import TOKEN, LoopbackHub

from bundle_spec.hub import remote


@pytest.fixture(scope="session")
def loopback_hub():
    server = LoopbackHub()
    yield server
    server.close()


@pytest.fixture
def hub(loopback_hub, tmp_path_factory, monkeypatch):
    """Points huggingface_hub at the loopback server, and fails a request to anywhere else.

    Child processes get the same address, token and cache through the environment.
    """
    home, url = tmp_path_factory.mktemp("hub-home"), loopback_hub.url
    loopback_hub.reset()
    for name, value in {"HF_ENDPOINT": url, "HF_HOME": home, "HF_TOKEN": TOKEN}.items():
        monkeypatch.setenv(name, str(value))
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_ASSETS_CACHE": str(home / "assets"),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "DOWNLOAD_CHUNK_SIZE": 64,  # so that a small file can be broken off part way
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)

    loopback_hub.home, loopback_hub.waits = home, []
    for module in (remote, _http, file_download):
        clock = SimpleNamespace(**{**vars(module.time), "sleep": loopback_hub.waits.append})
        monkeypatch.setattr(module, "time", clock)

    def only_loopback(request):
        if not str(request.url).startswith(f"{url}/"):
            pytest.fail(f"a test tried to reach {request.url}")

    def client():
        # No proxy from the environment, and no certificates to load for plain HTTP.
        hooks = {"request": [only_loopback, _http.hf_request_event_hook]}
        return _http.httpx2.Client(
            event_hooks=hooks, follow_redirects=True, trust_env=False, verify=False
        )

    huggingface_hub.set_client_factory(client)
    yield loopback_hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.fixture
def xet(hub, monkeypatch):
    """The same Hub, with uploads through hf_xet, as they are by default."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    settings = {
        "HF_XET_CACHE": hub.home / "xet",
        "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": f"{hub.url}/xet",
        "HF_XET_TELEMETRY_ENABLED": 0,
        "HF_XET_XORB_COMPRESSION_POLICY": "none",
        "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": 1,
        "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms",
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    _xet.abort_xet_session()  # the next one reads the settings
    yield hub
    _xet.abort_xet_session()
