"""A real Jupyter server, and a notebook on it that is driven as a user would."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import nbformat
from playwright.sync_api import expect

EXTENSION = "jupyter-torch-explorer"
SPLASH = "@jupyterlab/apputils-extension:splash"  # its animation keeps a core busy where there is no GPU
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
}


class Server:
    """JupyterLab and Notebook 7 on a free local port, with all their files and settings under `folder`.

    `kernels` is a folder whose kernel specs come before the environment's own.
    """

    def __init__(self, folder, python=sys.executable, kernels=None):
        self.root = Path(folder, "root")
        self.root.mkdir(parents=True)
        self.token = secrets.token_hex(16)
        for name, values in SETTINGS.items():
            path = Path(folder, "settings", f"{name}.jupyterlab-settings")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))
        folders = {
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTER_RUNTIME_DIR": "runtime",
            "JUPYTERLAB_SETTINGS_DIR": "settings",
            "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
            "IPYTHONDIR": "ipython",
        }
        environment = os.environ | {name: str(Path(folder, part)) for name, part in folders.items()}
        if kernels:
            environment["JUPYTER_PATH"] = str(kernels)
        options = [
            *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
            f"--IdentityProvider.token={self.token}",
            "--LabApp.expose_app_in_browser=True",
            "--JupyterNotebookApp.expose_app_in_browser=True",
            "--LabApp.extension_manager=readonly",
            "--LabApp.news_url=",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--LanguageServerManager.autodetect=False",
            "--ServerApp.terminals_enabled=False",
        ]
        self.log = Path(folder, "server.log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [python, "-m", "jupyterlab", *options],
                cwd=self.root,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.url = self._wait_for_url(Path(folder, "runtime"))

    def _wait_for_url(self, runtime):
        """The server's address, once it answers. Jupyter writes the port that it chose into the folder `runtime`."""
        for _ in range(1200):
            if self.process.poll() is not None:
                break
            for info in runtime.glob("jpserver-*.json"):
                with contextlib.suppress(OSError, ValueError):
                    self.url = f"http://127.0.0.1:{json.loads(info.read_text())['port']}"
                    self.call("GET", "status")
                    return self.url
            time.sleep(0.1)
        self.stop()
        raise RuntimeError(f"JupyterLab did not start:\n{self.log.read_text()}")

    def call(self, method, path):
        """The answer of Jupyter's REST API to a request without a body."""
        headers = {"Authorization": f"token {self.token}"}
        request = urllib.request.Request(f"{self.url}/api/{path}", method=method, headers=headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return json.loads(response.read() or "null")

    def enable_extension(self, enabled):
        """Does what `jupyter labextension enable` or `disable` does. It holds from the next page load."""
        path = self.root.with_name("config") / "labconfig" / "page_config.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        disabled = {EXTENSION: not enabled, SPLASH: True}
        # The build check starts Node on the server for each page that loads.
        path.write_text(json.dumps({"disabledExtensions": disabled, "buildCheck": False}))

    def stop_kernels(self):
        for session in self.call("GET", "sessions"):
            self.call("DELETE", f"sessions/{session['id']}")

    def stop(self):
        self.process.terminate()
        self.process.wait(60)

    def write(self, *cells):
        """A new notebook of these code cells. Gives its name."""
        name = f"notebook-{secrets.token_hex(3)}.ipynb"
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        code = [nbformat.v4.new_code_cell(cell.strip()) for cell in cells]
        nbformat.write(nbformat.v4.new_notebook(cells=code, metadata={"kernelspec": kernel}), self.root / name)
        return name


def has_lab_with_extension(page, server):
    """Whether the page is this server's JupyterLab, and our extension runs in it."""
    if page.is_closed() or not page.url.startswith(f"{server.url}/lab"):
        return False
    return page.evaluate("(plugin) => window.jupyterapp?.isPluginActivated(plugin)", f"{EXTENSION}:plugin")


def close_documents(page):
    """Leaves JupyterLab as it starts: no notebook and no right panel. Unsaved changes are dropped."""
    page.evaluate(
        """() => {
            for (const widget of [...jupyterapp.shell.widgets("main")]) widget.dispose();
            jupyterapp.shell.collapseRight();
        }"""
    )


class Notebook:
    """One notebook, open in a page.

    `app` is `lab` or `notebook`. With `load=False`, the notebook opens in the JupyterLab that the page already shows.
    """

    def __init__(self, page, server, name, *, app="lab", extension=True, kernel=True, load=True):
        self.page, self.server, self.name = page, server, name
        self.path = server.root / name
        self.cells = page.locator(".jp-NotebookPanel .jp-Cell")
        server.enable_extension(extension)
        if load:
            place = f"lab/workspaces/w{secrets.token_hex(3)}/tree" if app == "lab" else "notebooks"
            page.goto(f"{server.url}/{place}/{name}?token={server.token}")
        else:
            self.command("docmanager:open", path=name)
        self.wait(kernel=kernel)

    def wait(self, *, kernel=True):
        """Waits until the notebook is drawn and its kernel is idle. Scripts in the page then know it as `notebook`."""
        expect(self.cells.first).to_be_visible()
        self.page.evaluate("() => jupyterapp.restored")
        self.page.evaluate(
            "() => { window.notebook = [...jupyterapp.shell.widgets('main')].find((widget) => widget.sessionContext) }"
        )
        if kernel:
            self.page.wait_for_function("notebook.sessionContext.session?.kernel?.status === 'idle'")

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
        )

    def activate(self, index):
        self.page.evaluate(
            "(index) => { jupyterapp.shell.activateById(notebook.id); notebook.content.activeCellIndex = index }", index
        )

    def run(self, *indices):
        """Runs these cells in turn, each to its end."""
        for index in indices:
            self.activate(index)
            self.command("notebook:run-cell")

    def ask(self, expression):
        """The repr of an expression in the kernel, which does not count as a cell."""
        reply = self.page.evaluate(
            """async (expression) => {
                const request = { code: "", silent: true, user_expressions: { answer: expression } };
                const reply = await notebook.sessionContext.session.kernel.requestExecute(request).done;
                return reply.content.user_expressions.answer;
            }""",
            expression,
        )
        assert reply["status"] == "ok", f"{reply['ename']}: {reply['evalue']}"
        return reply["data"]["text/plain"]

    def until(self, expression, expected):
        """Waits for an expression in the kernel to have a value."""
        for _ in range(300):
            if self.ask(expression) == repr(expected):
                return
            self.page.wait_for_timeout(100)
        assert self.ask(expression) == repr(expected)

    def save(self):
        self.page.evaluate("() => notebook.context.save()")

    def view(self, index, state="live"):
        """The viewer under a cell, once it is "live" (linked to the kernel) or "saved", as `state` asks."""
        view = self.cells.nth(index).locator(f'[data-explorer="{state}"]')
        view.first.scroll_into_view_if_needed()
        return view
