import os
import signal

# Ranks are forked, which a process with running thread pools does not survive.
os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TOKENIZERS_PARALLELISM": "false"}

# A shell starts its background jobs with Ctrl-C ignored. Forked ranks inherit this handler.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402

pytest.register_assert_rewrite("harness", "models", "trainers")

# TRL reports each trainer that is built, unless it is told not to.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
