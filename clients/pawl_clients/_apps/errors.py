class ClientError(Exception):
    """A failure whose message names the cause."""
