"""The explorer's server. Bokeh's scripts are served from the installed package, on loopback only."""

import asyncio
import socket
import webbrowser
from contextlib import suppress

from bokeh.document import Document
from bokeh.server.server import BaseServer
from bokeh.server.tornado import BokehTornado
from bokeh.settings import settings as bokeh_settings
from tornado.httpserver import HTTPServer
from tornado.ioloop import IOLoop

from rnnfast.forecast.charts.explore import Explorer
from rnnfast.forecast.charts.page import Page

LOOPBACK = "127.0.0.1"


def listen(port: int) -> socket.socket:
    listener = socket.create_server((LOOPBACK, port))
    listener.setblocking(False)
    return listener


def serve(explorer: Explorer, listener: socket.socket, *, browse: bool) -> None:
    """Until Ctrl-C."""
    port = listener.getsockname()[1]
    Page(explorer).fill(Document())  # any kernels are compiled now, not while a browser waits on a blank page

    async def run() -> None:
        bokeh_settings.resources.set_value("server")  # whatever BOKEH_RESOURCES says
        # The data travels only over the websocket, which refuses pages of any other origin.
        origins = [f"{LOOPBACK}:{port}", f"localhost:{port}"]
        app = BokehTornado({"/": lambda document: Page(explorer).fill(document)}, extra_websocket_origins=origins)
        server = HTTPServer(app)
        server.add_socket(listener)
        BaseServer(IOLoop.current(), app, server).start()
        print(f"Serving http://{origins[0]}/ until Ctrl-C", flush=True)
        if browse:
            await asyncio.to_thread(webbrowser.open, f"http://{origins[0]}/")
        await asyncio.Event().wait()

    with suppress(KeyboardInterrupt):
        asyncio.run(run())
