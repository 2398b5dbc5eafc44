"""A viewer in a page, as a test sees it: from an exported file, or linked to a widget in the test's own process."""

import base64
import contextlib
import gzip
import json
from xml.etree import ElementTree

import msgspec
from playwright.sync_api import expect

from explorer import ExplorerError
from explorer.graph.messages import Request
from explorer.render.export import script

# `kernel.busy` holds answers back until `kernel.free()`, as a running cell does.
MOUNT = """async ([script, packed, state]) => {
    window.views = await import(URL.createObjectURL(new Blob([script], {type: "text/javascript"})));
    window.bundle = views.viewer;
    window.lifetime = new AbortController();
    if (!packed) return;
    const held = [];
    window.kernel = {
        busy: false,
        free: () => { kernel.busy = false; held.splice(0).forEach((go) => go()); },
        async request(message) {
            if (kernel.busy) await new Promise((go) => held.push(go));
            const {reply, error} = JSON.parse(await askPython(message));
            if (error) throw new Error(error);
            return reply;
        },
    };
    window.mountedAt = performance.now();
    window.viewer = bundle.mount(document.querySelector("main"), {
        snapshot: await bundle.unpack(packed), kernel, state, signal: lifetime.signal,
        onState: (state) => { window.state = state; },
    });
}"""
# The green channel, from 0 to 255, of an SVG text's fill or of another element's background.
BRIGHTNESS = """(element) => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d");
    pen.fillStyle = getComputedStyle(element)[element.tagName === "text" ? "fill" : "backgroundColor"];
    pen.fillRect(0, 0, 1, 1);
    return pen.getImageData(0, 0, 1, 1).data[1];
}"""
# The words that stick out of their box in the graph, or out of their column in the outline.
OVERFLOWING = """(root) => [...root.querySelectorAll("[data-node] > text, .tx-share")].filter((part) => {
    const range = document.createRange();
    range.selectNodeContents(part);
    const words = (part.tagName === "text" ? part : range).getBoundingClientRect();
    const room = (part.tagName === "text" ? part.parentNode.querySelector("rect") : part).getBoundingClientRect();
    return words.left < room.left - 1 || words.right > room.right + 1;
}).map((part) => part.textContent)"""
HOST = '<!doctype html><link rel="icon" href="data:,"><main style="width: 1200px"></main><div style="height: 200vh">'


def packed_text(content):
    """Packs any JSON as a snapshot is packed."""
    return base64.b64encode(gzip.compress(json.dumps(content).encode())).decode()


def load_bundle(page, folder, packed=None, state=None):
    """Opens a page that scrolls, with the viewer's module as `bundle`, and mounts a packed snapshot if given one."""
    (folder / "host.html").write_text(HOST)
    page.goto((folder / "host.html").as_uri())
    page.evaluate(MOUNT, [script("viewer.js"), packed, state])


@contextlib.contextmanager
def serve(page, widget):
    """Lets the page's `kernel` be answered by a widget, and gives the list that the requests are added to."""
    asked = []

    def answer(message):
        asked.append(message)
        try:
            return msgspec.json.encode({"reply": widget._reply(msgspec.convert(message, Request))}).decode()
        except ExplorerError as error:
            return json.dumps({"error": str(error)})

    with page.expose_function("askPython", answer):
        yield asked


def words(svg):
    """The texts of a picture, sorted."""
    return sorted(part.text for part in ElementTree.fromstring(svg).iter() if part.tag.endswith("}text"))


class Screen:
    """The parts of one viewer, and what a user does with them. A `key` is the key of a box in the graph."""

    def __init__(self, page, root=None):
        self.page, self.root = page, root or page.locator("[data-explorer]")
        self.inspector = self.root.get_by_label("Inspector", exact=True)
        self.graph = self.root.get_by_role("application")
        self.selected = self.root.locator("[data-node].tx-selected")
        expect(self.root.locator("[data-node]").first).to_be_attached()

    def box(self, key):
        return self.root.locator(f"[data-node={json.dumps(key, ensure_ascii=False)}]")

    def keys(self, selector=""):
        return self.root.locator(f"[data-node]{selector}").evaluate_all("all => all.map((box) => box.dataset.node)")

    def place(self, key):
        """Where a box is on the screen, once the picture has come to rest."""
        expect(self.graph).to_have_attribute("aria-busy", "false")
        self.page.evaluate("Promise.allSettled(document.getAnimations().map((motion) => motion.finished))")
        return self.box(key).locator("rect").first.bounding_box()

    def in_view(self, key):
        box, view = self.place(key), self.graph.bounding_box()
        sides = (("x", "width"), ("y", "height"))
        return all(view[at] <= box[at] and box[at] + box[size] <= view[at] + view[size] for at, size in sides)

    def press(self, key, action):
        self.box(key).locator(f"[data-action={action}]").click()

    def go(self, query, key):
        """Goes to the first match of a search, which must be the box `key`."""
        search = self.root.get_by_role("searchbox")
        search.fill(query)
        self.root.get_by_role("treeitem").first.click()
        self.expect_selected(key)
        search.fill("")

    def export(self, name):
        """The bytes that a button of the Export menu downloads."""
        self.root.get_by_label("Export").click()
        with self.page.expect_download() as started:
            self.button(name).click()
        return started.value.path().read_bytes()

    def expect_selected(self, key):
        expect(self.selected).to_have_attribute("data-node", key)

    def section(self, title):
        return self.inspector.get_by_role("region", name=title, exact=True)

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def tab(self, name):
        self.root.get_by_role("tab", name=name).click()
