import os

# Ranks are forked, which a process with running thread pools does not survive.
os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TOKENIZERS_PARALLELISM": "false"}

import pytest  # noqa: E402

pytest.register_assert_rewrite("harness", "models")
