"""What all our widgets share: the loader, the notebook output, questions and answers, and a lifetime."""

import base64
import html
import uuid
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Literal

import anywidget
import graphviz
import msgspec
import traitlets

from explorer.graph import messages
from explorer.graph.errors import ExplorerError
from explorer.render import drawing
from explorer.render.export import script
from explorer.widget import cells
from explorer.widget.budget import OUTPUT_BYTES, PICTURE_BYTES, STATIC_BYTES, stored_size

MIME_TYPE = "application/vnd.torch-explorer+json"
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
OUTPUT_VERSION = 1
_REPLAYING_REQUESTS = (messages.ValueRequest, messages.BadValueRequest, messages.InfluenceRequest)


class Widget(anywidget.AnyWidget):
    """A widget that is connected while a notebook shows it, and connects again when it is shown again.

    Its synced state is a few kilobytes, because a page reload fetches, and some tools save, every widget's state.
    """

    _kind: ClassVar[Literal["trace", "comparison", "model"]]
    _initialised = False  # ipywidgets calls `open` from `__init__`, and would then keep a widget that is never shown
    _esm = traitlets.Unicode().tag(sync=True)
    _header: "traitlets.Dict[str, Any]" = traitlets.Dict().tag(sync=True)
    _place = traitlets.Unicode().tag(sync=True)  # which output of which cell this is, so that a re-run keeps its view
    _summary = traitlets.Unicode().tag(sync=True)  # shown until the viewer has loaded, and where it cannot
    _picture_url = traitlets.Unicode().tag(sync=True)  # shown with `_summary` in Colab, which draws from saved state
    _ipython_display_ = None  # ipywidgets 7 defines this, and IPython would call it instead of `_repr_mimebundle_`

    def __init__(self, title: str, summary: str, name: str | None = None, **traits: Any) -> None:
        """`name` stands for the title in `_place`, which must stay the same when the cell is edited."""
        self._identity = messages.Header(uuid.uuid4().hex, self._kind, title)
        self._cells: set[str | None] = set()  # the ids of the cells whose outputs show this widget
        self._id_was_read = False  # other code has read `model_id`, so a container such as `HBox` may hold this widget
        super().__init__(
            model_id=self._identity.id,
            _esm=script("loader.js"),
            _header=msgspec.to_builtins(self._identity),
            _place=f"{cells.running_cell() or ''}/{self._kind}/{name or title}",
            _summary=summary,
            **traits,
        )
        self.on_msg(Widget._receive)
        self._initialised = True

    def _digraph(self) -> graphviz.Digraph | None:
        """The graph to draw for front ends that run no JavaScript."""
        return None

    def _picture(self) -> str | None:
        with suppress(ExplorerError):  # without Graphviz, the viewer and the text still work
            if (digraph := self._digraph()) is not None:
                return drawing.svg(digraph)
        return None

    def _packed(self, budget: int) -> str:
        """The snapshot that the viewer starts from, packed into at most `budget` bytes."""
        raise NotImplementedError

    def _content(self) -> str:
        """The snapshot for a live view."""
        return self._packed(OUTPUT_BYTES)

    def _content_for_output(self) -> str:
        """The snapshot that replaces the one in the notebook's output, which also holds the summary."""
        return self._packed(OUTPUT_BYTES - stored_size(self._summary))

    def _reply(self, request: messages.Request) -> object:
        raise ExplorerError(f"A {self._kind} widget has no answer to {request!r}.")

    def _catch_up(self) -> None:
        """Update from the kernel's current state. It is called after each cell, and before each display."""

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        id_was_read = self._id_was_read
        data, metadata = super()._repr_mimebundle_() or ({}, {})
        self._id_was_read = id_was_read
        self._catch_up()
        self._cells.add(cells.running_cell())
        if cells.is_unattended():  # a front end would prefer the widget to the picture, and find no kernel for it
            del data[WIDGET_MIME_TYPE]
        data |= self._static_forms()
        packed = self._packed(OUTPUT_BYTES - sum(map(stored_size, data.values())) - len(self._picture_url))
        output = messages.Output(OUTPUT_VERSION, self._identity, packed, self._place)
        return {**data, MIME_TYPE: msgspec.to_builtins(output)}, metadata

    def _static_forms(self) -> dict[str, str]:
        """The text and the picture, by MIME type. A front end shows only one type, so the HTML form holds both."""
        forms = {"text/plain": self._summary}
        if (picture := self._picture()) is None or stored_size(picture) > PICTURE_BYTES:
            return forms
        forms["image/svg+xml"] = picture
        url = f"data:image/svg+xml;base64,{base64.b64encode(picture.encode()).decode()}"
        room = STATIC_BYTES - sum(map(stored_size, forms.values()))
        if cells.in_colab() and len(url) <= room:
            self._picture_url, room = url, room - len(url)
        both = f'<pre>{html.escape(self._summary)}</pre><img alt="The traced graph" style="max-width:100%" src="{url}">'
        return forms | {"text/html": both} if stored_size(both) <= room else forms

    def _receive(self, content: object, buffers: object) -> None:
        match msgspec.convert(content, messages.Question | messages.Release):
            case messages.Release():
                self._release()
            case question if isinstance(question.request, _REPLAYING_REQUESTS):
                cells.between_cells(partial(self._answer, question))
            case question:
                self._answer(question)

    def _answer(self, question: messages.Question) -> None:
        try:
            match question.request:
                case messages.ScriptRequest():
                    reply: object = script("viewer.js")
                case messages.ContentRequest(for_output=True):
                    reply = self._content_for_output()
                case messages.ContentRequest():
                    reply = self._content()
                case request:
                    reply = self._reply(request)
            answer = messages.Answer(question.id, msgspec.json.encode(reply).decode())
        except Exception as error:  # the view would otherwise wait for ever
            cause = str(error) if isinstance(error, ExplorerError) else f"{type(error).__name__}: {error}"
            answer = messages.Answer(question.id, error=cause)
        self.send(msgspec.to_builtins(answer))

    @property
    def model_id(self) -> str:
        """The id by which other widgets refer to this one. Asking for it connects a closed widget again."""
        self.open()
        self._id_was_read = True
        return self._identity.id

    def open(self) -> None:
        """Connect to the browser. Without a kernel there is none, and ipywidgets would only keep the trace alive."""
        if not self._initialised:
            return
        cells.follow(self)
        if self.comm is None and cells.has_kernel():
            self.layout.open()
            super().open()

    def close(self) -> None:
        """Free the connection, and with it the trace. Views that remain go on from their snapshot."""
        if self.comm is not None:
            super().close()
            self.layout.close()
            self.__dict__.pop("_repr_mimebundle_", None)  # ipywidgets 8 sets it to None, to bar another display
        cells.followers.discard(self)

    def __del__(self) -> None:
        """Nothing is left to close: ipywidgets holds a widget while it is open."""

    def _before_cell(self, cell: str | None) -> None:
        """Running a cell again clears its output. The widget is released once no output shows it."""
        if cell is not None and cell in self._cells:
            self._cells.remove(cell)
            if not self._cells:
                self._release()

    def _release(self) -> None:
        # A container that holds a closed widget could never be displayed again.
        if not self._is_in_container():
            self._cells.clear()
            self.close()
            self._id_was_read = False

    def _is_in_container(self) -> bool:
        if not self._id_was_read:  # reading every widget's state takes seconds after many progress bars
            return False
        others = self.get_manager_state()["state"].values()
        return any(self._identity.id in str(other["state"].get("children")) for other in others)
