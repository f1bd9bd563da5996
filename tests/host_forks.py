"""Forks (see tests/forks.py) on the hosts of tests/hosts.py. This file is a script, with three commands.

on SPACE NAME ARGUMENTS   Enter a host's network namespace, and become `python ARGUMENTS`.
serve SOCKET              Fork megalm's agent for each login that asks.
login SOCKET              What sshd runs. It hands its streams to a forked agent, and lasts as long as that does.
"""

import ctypes
import json
import os
import shlex
import signal
import socket
import sys

_CLONE_NEWUTS, _CLONE_NEWNET = 0x04000000, 0x40000000


def on(space, name, *arguments):
    from torch.distributed.elastic.rendezvous import dynamic_rendezvous

    from tests.forks import become

    # It only labels log records, and searches all imported modules each time. With as many as a fork has, that is
    # slower than the tests' heartbeats.
    dynamic_rendezvous.get_method_name = lambda depth=2: "unknown"
    libc = ctypes.CDLL(None)
    with open(f"/run/netns/{space}") as namespace:
        assert libc.setns(namespace.fileno(), _CLONE_NEWNET) == libc.unshare(_CLONE_NEWUTS) == 0
    socket.sethostname(name)
    become([sys.executable, *arguments], dict(os.environ))


def serve(path):
    from tests.forks import become

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server = socket.create_server(path, family=socket.AF_UNIX)
    while True:
        with server.accept()[0] as connection:
            message, streams, _, _ = socket.recv_fds(connection, 1 << 16, 3)
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for number, stream in enumerate(streams):
                    os.dup2(stream, number)
                folder, command, env = json.loads(message)
                os.chdir(folder)
                become(command, env)
            for stream in streams:
                os.close(stream)


def login(path):
    _cd, folder, _and, _exec, _env, *words = shlex.split(os.environ["SSH_ORIGINAL_COMMAND"])
    variables, command = dict(word.split("=", 1) for word in words[:-3]), words[-3:]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        socket.send_fds(
            connection, [json.dumps([folder, command, os.environ | variables]).encode()], [0, 1, 2]
        )
        connection.recv(1)


if __name__ == "__main__":
    {"on": on, "serve": serve, "login": login}[sys.argv[1]](*sys.argv[2:])
