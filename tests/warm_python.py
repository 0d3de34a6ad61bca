"""A `python` for scripts, each in a fork of a server of warm_sessions.py. Its first argument is the address."""

import os
import sys

import warm_sessions

if __name__ == "__main__":
    sys.exit(warm_sessions.Fork(sys.argv[1], sys.argv[2:], (0, 1, 2), ".", dict(os.environ), os.getpgid(0)).status())
