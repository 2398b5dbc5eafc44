"""Finds Chromium. Run as a script, it installs one if there is none."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

INSTALL_SECONDS = 600
ADVICE = "The browser tests need Chromium. Put `chromium` on PATH, or run `python -m playwright install chromium`."


def find(playwright):
    """The program on PATH, or else Playwright's own, or else None."""
    names = ["chromium", "chromium-browser", "google-chrome", "google-chrome-stable"]
    candidates = [*map(shutil.which, names), playwright.chromium.executable_path]
    return next((path for path in candidates if path and Path(path).exists()), None)


def installers():
    yield [sys.executable, "-m", "playwright", "install", "--no-shell", "chromium"]
    if hasattr(os, "geteuid") and os.geteuid() == 0 and shutil.which("apt-get"):
        yield ["sh", "-c", "apt-get update -q && DEBIAN_FRONTEND=noninteractive apt-get install -qy chromium"]


def main():
    with sync_playwright() as playwright:
        for command in installers():
            if find(playwright) is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    subprocess.run(command, check=False, timeout=INSTALL_SECONDS)
        if find(playwright) is None:
            sys.exit(ADVICE)


if __name__ == "__main__":
    main()
