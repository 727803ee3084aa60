"""The clients import nothing of Pawl's, so their errors are made Pawl's here, to be shown in one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from pawl_core._errors import PawlError


@contextmanager
def one_line_errors() -> Iterator[None]:
    from pawl_clients._errors import ClientError

    try:
        yield
    except ClientError as error:
        raise PawlError(str(error)) from error
