"""The clients import nothing of Pawl's, so their errors are made Pawl's here, to be shown in one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from _pawl_core import PawlError


@contextmanager
def one_line_errors() -> Iterator[None]:
    from pawl_clients._apps import ClientError

    try:
        yield
    except ClientError as error:
        raise PawlError(str(error)) from error
