"""Protobuf messages on a socket, each behind a two-byte length."""


def send(connection, message):
    payload = message.SerializeToString()
    connection.sendall(len(payload).to_bytes(2) + payload)


def receive(stream, kind):
    """The next message, or None once the other side has hung up."""
    header = stream.read(2)
    size = int.from_bytes(header)
    payload = stream.read(size)
    return kind.FromString(payload) if len(header) == 2 and len(payload) == size else None
