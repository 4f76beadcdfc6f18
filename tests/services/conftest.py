import socket

import pytest

from tests.services.s3 import environment


@pytest.fixture(autouse=True, scope="package")
def _no_real_s3():
    """An s3:// address opened without the `s3` fixture meets a closed port of ours, and never AWS."""
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        for name, value in environment(f"http://127.0.0.1:{closed.getsockname()[1]}").items():
            patch.setenv(name, value)
        yield
