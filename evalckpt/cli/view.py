"""`evalckpt view`."""

import argparse
import os
import threading
from contextlib import suppress

from evalckpt.cli.command import EXIT_INTERRUPTED, EXIT_OK, Commands, add_command, print_result
from evalckpt.extras import require
from evalckpt.text import tell


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError("expected a number up to 65535")
    return int(text)


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "view", view)
    parser.add_argument("path", help="a run, or a folder with runs under it")
    parser.add_argument("--port", type=_port, default=0, help="by default, any free port")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def _open_browser(address: str) -> None:
    """Open the browser that `BROWSER` names, or else a graphical one on the user's own screen."""
    import webbrowser

    with suppress(webbrowser.Error):
        # Not `webbrowser.open`, which falls back on browsers that take over the terminal.
        browser = webbrowser.get()
        is_text = type(browser) in (webbrowser.GenericBrowser, webbrowser.Elinks)
        is_remote = "SSH_CONNECTION" in os.environ and not os.environ.get("DISPLAY")
        if os.environ.get("BROWSER") or not (is_text or is_remote):
            browser.open(address)


def view(arguments: argparse.Namespace) -> int:
    """Watch a run, or a folder of runs, in a browser, and label its examples."""
    for module in ("starlette", "uvicorn"):
        require(module, "evalckpt view", "uvicorn starlette")
    from evalckpt.viewer.server import Server
    from evalckpt.viewer.site import Site

    site = Site(arguments.path, arguments.storage_options)
    server = Server(site, arguments.port)
    print_result(arguments, {"address": server.address}, server.address)
    tell(site.warning or f"Serving {site.label}. Press Ctrl-C to stop.")
    if not arguments.no_browser:
        threading.Thread(target=_open_browser, args=[server.address], daemon=True).start()
    # An orderly exit would wait for slow reads. Every label that was confirmed is durable already.
    server.run(on_signal=lambda: os._exit(EXIT_INTERRUPTED))
    return EXIT_OK
