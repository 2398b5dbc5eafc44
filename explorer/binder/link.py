"""The link that launches a folder on mybinder.org, from the folder's git remote."""

import re
import subprocess
from pathlib import Path
from urllib.parse import quote, urlsplit

from explorer.graph.errors import ExplorerValueError

_SERVICE = "https://mybinder.org"
_SCP_STYLE = re.compile(r"(?:[^@/]+@)?([^:/\\]{2,}):(?!//)(.+)")  # git@host:owner/name


def launch_link(folder: Path, notebook: str) -> str:
    """The link that opens `notebook` on the current branch. If there can be no link, the error says why."""
    top = _git(folder, "rev-parse", "--show-toplevel")
    if not top or not folder.samefile(top):
        raise ExplorerValueError("Binder builds the top of a git repository. Run `git init` there, add a remote")
    if not (remotes := _git(folder, "remote").splitlines()):
        raise ExplorerValueError("It has no git remote. Add one with `git remote add origin URL`")
    remote = "origin" if "origin" in remotes else remotes[0]
    # Not `remote get-url`, which applies this machine's rewriting rules.
    if (repository := _repository(_git(folder, "config", "--get", f"remote.{remote}.url"))) is None:
        raise ExplorerValueError(f"Binder cannot reach the remote `{remote}`. Point it at a public git host")
    branch = _git(folder, "branch", "--show-current") or "HEAD"
    place = quote(f"lab/tree/{quote(notebook)}", safe="")
    return f"{_SERVICE}/v2/{repository}/{quote(branch, safe='')}?urlpath={place}"


def badge(link: str) -> str:
    """Markdown for a README."""
    return f"[![Launch on Binder]({_SERVICE}/badge_logo.svg)]({link})"


def _repository(url: str) -> str | None:
    """Binder's name for a remote. The link will be published, so a user name or token in the URL is left out."""
    if scp := _SCP_STYLE.fullmatch(url):
        url = f"ssh://{scp[1]}/{scp[2]}"
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    path = parts.path.strip("/")
    if not parts.hostname or not path or parts.scheme == "file":
        return None
    if parts.hostname == "github.com":
        return f"gh/{quote(path.removesuffix('.git'))}"
    if parts.hostname == "gitlab.com":
        return f"gl/{quote(path.removesuffix('.git'), safe='')}"
    web = parts.scheme in ("http", "https")
    origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}" if web else f"https://{parts.hostname}"
    return f"git/{quote(f'{origin}/{path}', safe='')}"


def _git(folder: Path, *arguments: str) -> str:
    """What git prints, or nothing if it fails or is not installed."""
    try:
        return subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return ""
