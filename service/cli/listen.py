"""Opens the server's socket."""

import socket

from service.errors import OctavoError


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        message = f"Cannot listen on {host}:{port}: {error.strerror}."
        raise OctavoError("invalid_settings", message, "Choose another --port or --host.") from error
    # Accepted connections inherit this. Without it, each reply on a kept-alive one waits for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
