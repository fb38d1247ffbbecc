import os
import socket

import pytest

from tests.conftest import UNOPTIMISED


@pytest.fixture
def host_environments():
    """The variables of two local processes that form a cluster, with so many devices each."""

    def environments(devices):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        shared = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "XLA_FLAGS": UNOPTIMISED}
        return [shared | {"SPECJAX_CLUSTER": f"{address},{index}/2"} for index in range(2)]

    return environments
