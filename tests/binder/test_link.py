import subprocess

import nbformat
import pytest

from explorer import ExplorerError
from explorer.binder.link import launch_link
from explorer.cli import main


def git(folder, *arguments):
    subprocess.run(["git", "-C", folder, *arguments], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("remote", "repository"),
    [
        ("https://github.com/owner/demo", "gh/owner/demo"),
        ("https://name:secret@GitHub.com/owner/demo.git/", "gh/owner/demo"),
        ("git@github.com:owner/demo.git", "gh/owner/demo"),
        ("ssh://git@gitlab.com:22/group/part/demo.git", "gl/group%2Fpart%2Fdemo"),
        ("https://secret@example.org:8443/demo.git?token=secret", "git/https%3A%2F%2Fexample.org%3A8443%2Fdemo.git"),
        ("git@example.org:team/demo.git", "git/https%3A%2F%2Fexample.org%2Fteam%2Fdemo.git"),
    ],
)
def test_a_link_names_the_repository_and_no_credentials(remote, repository, tmp_path):
    git(tmp_path, "init", "--initial-branch", "demos/one")
    git(tmp_path, "remote", "add", "backup", "https://example.org/other")
    git(tmp_path, "remote", "add", "origin", remote)
    expected = f"https://mybinder.org/v2/{repository}/demos%2Fone?urlpath=lab%2Ftree%2Fa%2520%25281%2529.ipynb"
    assert launch_link(tmp_path, "a (1).ipynb") == expected


@pytest.mark.parametrize("remote", ["../elsewhere", "file://host/demo.git", "C:\\demo", "https://[broken/demo"])
def test_a_remote_that_binder_cannot_reach_gives_no_link(remote, tmp_path):
    git(tmp_path, "init")
    git(tmp_path, "remote", "add", "origin", remote)
    with pytest.raises(ExplorerError, match="cannot reach the remote `origin`"):
        launch_link(tmp_path, "demo.ipynb")


def test_the_command_prints_the_link_once_the_folder_itself_has_a_remote(tmp_path, capsys):
    nbformat.write(nbformat.v4.new_notebook(), tmp_path / "demo.ipynb")
    out = tmp_path / "out"

    def printed():
        assert main(["binder", str(tmp_path / "demo.ipynb"), "-o", str(out)]) == 0
        return capsys.readouterr()

    git(tmp_path, "init")
    git(tmp_path, "remote", "add", "origin", "https://github.com/owner/outer")
    link, note = printed()
    assert link == "" and "git init" in note
    git(out, "init", "--initial-branch", "main")
    link, note = printed()
    assert link == "" and "git remote add" in note
    git(out, "remote", "add", "origin", "https://github.com/owner/demo")
    link = "https://mybinder.org/v2/gh/owner/demo/main?urlpath=lab%2Ftree%2Fdemo.ipynb"
    assert printed().out.splitlines() == [link, f"[![Launch on Binder](https://mybinder.org/badge_logo.svg)]({link})"]
