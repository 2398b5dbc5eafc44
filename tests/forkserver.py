"""A Python that starts with torch already imported, which saves some seconds for each kernel or script of a test.

A server imports the slow libraries once, but never explorer. `started()` gives a command to use in place of `python`.
That command is a small client: the server forks a process with the client's arguments, folder, environment and standard
streams, and the client passes signals to it and ends with its status. Each process is still new, and shares no state.

A test of what an import does, or of how Python shuts down, needs `sys.executable` instead. A forked process also does
not flush files that its program left open, and its resident memory lacks the libraries' pages that it has not read.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback

LIBRARIES = ["torch", "torch._dynamo", "pandas", "IPython", "ipykernel.ipkernel", "sklearn.datasets"]


@contextlib.contextmanager
def started():
    """Gives a command that takes `-m module`, `-c code` or a script, and then that program's arguments."""
    if sys.platform != "linux":  # elsewhere it is not safe to fork after these imports
        yield [sys.executable]
        return
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := os.path.join(folder, "socket"))
        listener.listen()  # so clients can connect at once, and wait while the server imports
        command = [sys.executable, "-P", __file__, "serve"]
        with subprocess.Popen(command, stdin=listener) as server:
            listener.close()  # or clients would wait for ever if the server died
            try:
                yield [sys.executable, "-I", "-S", __file__, address]
            finally:
                server.terminate()


def run_client(address, arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"\n"], [0, 1, 2])
    connection.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
    replies = connection.makefile()
    pid = int(replies.readline())

    def forward(number, frame):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, forward)
    status = int(replies.readline())
    sys.exit(status if status >= 0 else 128 - status)


def serve():
    """Returns only in a forked process, with the arguments that it should run."""
    parent = os.getppid()
    gc.disable()
    for name in LIBRARIES:
        with contextlib.suppress(ModuleNotFoundError):  # `make oldest` installs fewer of them
            importlib.import_module(name)
    gc.freeze()  # a collection would otherwise copy every page of the server's memory
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    with socket.socket(fileno=os.dup(0)) as listener:
        listener.settimeout(5)
        while os.getppid() == parent:
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                continue
            if os.fork() == 0:
                break
            connection.close()
        else:
            sys.exit()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    return fork_for(connection)


def fork_for(connection):
    """Forks again. The child takes the client's place and returns, while this process watches both."""
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile() as requests:
        arguments, folder, environment = json.loads(requests.readline())
    if pid := os.fork():
        watch(connection, pid)
    connection.close()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs with it ignored
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    return arguments


def watch(connection, pid):
    """Tells the client the child's status, or kills the child if the client is killed first."""

    def end_with_client():
        with contextlib.suppress(OSError):
            connection.sendall(b"%d\n" % pid)
            connection.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=end_with_client).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % status)
    os._exit(0)


def run_as_python(arguments):
    match arguments:
        case ["-m", module, *rest]:
            sys.argv[:] = ["-m", *rest]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv[:] = ["-c", *rest]
            sys.path.insert(0, "")
            exec(code, {"__name__": "__main__"})
        case [script, *_]:
            sys.argv[:] = arguments
            sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
            runpy.run_path(script, run_name="__main__")


def run_and_exit(arguments):
    """Ends as Python does, but does not free every object first, which takes most of a second with torch imported."""
    status = 0
    try:
        run_as_python(arguments)
    except SystemExit as exit_:
        status = exit_.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        run_and_exit(serve())
    else:
        run_client(sys.argv[1], sys.argv[2:])
