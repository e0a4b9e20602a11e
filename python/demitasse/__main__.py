"""The `demitasse` command, as the package installs it."""

import signal
import sys

from demitasse import _native


def main() -> int:
    """Run the command on this process's arguments, and return its exit status."""
    # Python's own handler would hold Ctrl-C back until the command had finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native._run_command(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
