"""The `shardwright` command."""

import signal
import sys

from shardwright import _native


def main() -> None:
    # Python's own handler would run only once the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["shardwright", *sys.argv[1:]], [sys.executable, *sys.orig_argv[1:]]))


if __name__ == "__main__":
    main()
