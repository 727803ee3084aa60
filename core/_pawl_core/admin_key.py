"""The admin key that a gateway makes for itself where none is set. Only the user who runs it can read the file."""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from _pawl_core.errors import PawlError
from _pawl_core.files import state_folder


def local_key_path(port: int) -> Path:
    """The Python client reads this path too. It names the port, so that no other local server is sent the key."""
    return state_folder() / f"admin-key-{port}"


def local_key(port: int) -> str:
    """Returns the key, which is made on first use and then kept, so that a console link outlives a restart."""
    path = local_key_path(port)
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        # Linked into place, so that workers which start together all read the same whole key.
        with NamedTemporaryFile("w", dir=path.parent) as file, suppress(FileExistsError):
            file.write(secrets.token_hex(24))
            file.flush()
            os.link(file.name, path)
        return path.read_text().strip()
    except OSError as error:
        advice = "set XDG_STATE_HOME to a folder that can be written, or set PAWL_ADMIN_KEY"
        raise PawlError(f"cannot keep an admin key in {path.parent} ({error.strerror}); {advice}") from error
