"""Listens on the loopback address, and serves a site to whoever has the token."""

import secrets
import socket
from collections.abc import Callable

import uvicorn

from evalckpt.errors import BadInput
from evalckpt.viewer.guard import guarded
from evalckpt.viewer.routes import application
from evalckpt.viewer.site import Site

_HOST = "127.0.0.1"


class Server:
    """Accepts connections from its creation, and answers them once `run` is called."""

    def __init__(self, site: Site, port: int) -> None:
        token = secrets.token_urlsafe(24)
        self._application = guarded(application(site), token)
        try:
            self._socket = socket.create_server((_HOST, port))
        except OSError as error:
            cause = str(error.strerror).partition(" (")[0]
            raise BadInput(
                f"Cannot listen on port {port}: {cause}. Give another --port, or leave it out to "
                "get a free one."
            ) from error
        self.address = f"http://{_HOST}:{self._socket.getsockname()[1]}/?token={token}"

    def run(self, on_signal: Callable[[], object]) -> None:
        """Serve for ever. Ctrl-C and SIGTERM call `on_signal`, in place of uvicorn's shutdown."""

        class Uvicorn(uvicorn.Server):
            def handle_exit(self, sig: int, frame: object) -> None:
                on_signal()

        # The access log would print the token.
        config = uvicorn.Config(
            self._application,
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            workers=1,
        )
        Uvicorn(config).run([self._socket])
