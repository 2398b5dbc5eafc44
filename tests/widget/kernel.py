import contextlib
import json

import pytest
from jupyter_client.manager import start_new_kernel

from explorer.widget.base import MIME_TYPE


class Kernel:
    """A real kernel, spoken to as a front end does."""

    def __init__(self, client):
        self.client = client

    def exchange(self, kind, content, metadata=None, until=None):
        """Sends a message, and gives the kernel's broadcasts until `until` accepts one, or else until it is idle."""
        message = self.client.session.msg(kind, content, metadata=metadata)
        self.client.shell_channel.send(message)
        heard = []
        while True:
            heard.append(last := self.client.get_iopub_msg(timeout=120))
            ours = last["parent_header"].get("msg_id") == message["msg_id"]
            if until(last) if until else ours and last["content"].get("execution_state") == "idle":
                return heard

    def run(self, code, cell=None):
        """Runs code that must neither raise nor write to stderr, and gives the kernel's broadcasts."""
        heard = self.exchange("execute_request", {"code": code, "silent": False, "allow_stdin": True}, {"cellId": cell})
        problems = [m["content"] for m in heard if m["msg_type"] == "error" or m["content"].get("name") == "stderr"]
        assert not problems
        return heard

    def show(self, code, cell=None):
        """Runs code that displays one widget, and gives that widget's id."""
        (data,) = [m["content"]["data"] for m in self.run(code, cell) if MIME_TYPE in m["content"].get("data", ())]
        return data[MIME_TYPE]["header"]["id"]

    def evaluate(self, expression):
        return "".join(m["content"].get("text", "") for m in self.run(f"print({expression}, end='')"))

    def tell(self, widget, content, until=None):
        """Sends a custom message to the widget with this id, as the viewer does."""
        data = {"method": "custom", "content": content}
        return self.exchange("comm_msg", {"comm_id": widget, "data": data}, until=until)

    def ask(self, widget, **request):
        """A widget's answer to one of the viewer's requests, or the text of its error."""

        def is_answer(message):
            return message["content"].get("data", {}).get("content", {}).get("type") == "answer"

        heard = self.tell(widget, {"type": "question", "id": "q", "request": request}, is_answer)
        answer = heard[-1]["content"]["data"]["content"]
        return answer.get("error") or json.loads(answer["json"])

    def comms(self):
        return set(self.client.comm_info(reply=True, timeout=120)["content"]["comms"])


@contextlib.contextmanager
def started(kernels):
    """The `python3` kernel from a folder of kernel specs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PATH", str(kernels))
        manager, client = start_new_kernel(kernel_name="python3")
    try:
        yield Kernel(client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
