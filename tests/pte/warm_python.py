"""A `python` whose processes are forks of one that has imported torch and the exporter, which takes many seconds.

Each is still a process of its own, with the real ExecuTorch, and the server never runs a program itself. With only a
socket as its argument this is the server, and with a script after that, a client.
"""

import contextlib
import json
import os
import socket
import sys


def _ask(address, arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [json.dumps([os.getcwd(), arguments]).encode()], [0, 1, 2])  # noqa: PTH109
        return int(server.recv(16) or 1)


def _serve(address):
    import gc
    import select

    gc.disable()
    import executorch.devtools
    import executorch.exir  # noqa: F401

    gc.freeze()
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print("ready", flush=True)
        while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:  # it closes when the tests end
            with listener.accept()[0] as client:
                if os.fork() == 0:
                    _run(client)
    with contextlib.suppress(ChildProcessError):  # so that `time` counts them
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _run(client):
    import runpy
    import traceback

    request, descriptors, *_ = socket.recv_fds(client, 1 << 16, 3)
    folder, sys.argv = json.loads(request)
    os.chdir(folder)
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.stdout.flush()
        with contextlib.suppress(OSError):  # a session ends by killing its process
            client.send(b"0")
    except BaseException:
        traceback.print_exc()
    os._exit(0)


if __name__ == "__main__":
    os._exit(_ask(sys.argv[1], sys.argv[2:]) if sys.argv[2:] else _serve(sys.argv[1]) or 0)
