"""A live view of a module."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from torch import nn

from explorer.api import model_display
from explorer.api.trace import Trace
from explorer.api.watch import Watch
from explorer.graph import inventory as rows
from explorer.graph.errors import ExplorerTypeError, ExplorerValueError
from explorer.graph.file import write_atomically
from explorer.graph.model import Record
from explorer.readers import files, programs, torchscript
from explorer.runtime._torch import script
from explorer.runtime.models import editing, exporting, inventory, listing, members
from explorer.runtime.models.watching import Watcher

if TYPE_CHECKING:
    import pandas as pd

    from explorer.widget.model import ModelWidget

_TableRow = TypeVar("_TableRow", bound=Record)


class Model:
    """A module's parameters, buffers and structure as tables. Each call reads the present state, and runs nothing.

    Names are those of `state_dict`. In a notebook, a `Model` shows as a widget that refreshes after each cell.

    >>> model = Model(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))).freeze("0.*")
    >>> model.parameters()[["name", "shape", "nbytes", "stop_gradient"]]
           name   shape  nbytes  stop_gradient
    0  0.weight  (8, 4)     128           True
    1    0.bias    (8,)      32           True
    2  2.weight  (2, 8)      64          False
    3    2.bias    (2,)       8          False
    """

    def __init__(self, module: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
        if not isinstance(module, nn.Module):
            raise ExplorerTypeError(
                f"Model needs a torch.nn.Module, not a {type(module).__name__}. "
                "Use Model.load for a file, Model.from_function for a function, and Model(program.module()) for an "
                "ExportedProgram."
            )
        if optimizer is not None and not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "state")):
            raise ExplorerTypeError(f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
        self.module = module
        self.optimizer = optimizer
        self._watch: Watch | None = None
        self._widget: ModelWidget | None = None

    def parameters(self, *, stats: bool = False) -> "pd.DataFrame":
        """A row per distinct parameter. `stats=True` reads weights and gradients for norms, ranges and NaN counts."""
        return self._tensors("parameter", stats)

    def buffers(self, *, stats: bool = False) -> "pd.DataFrame":
        """A row per distinct buffer. `stats=True` reads them for norms, ranges and NaN counts."""
        return self._tensors("buffer", stats)

    def attributes(self) -> "pd.DataFrame":
        """A row per attribute, of any module, that is no parameter, buffer or module."""
        return _table(rows.AttributeRow, members.attributes(self.module))

    def modules(self) -> "pd.DataFrame":
        """A row per distinct module, with totals over its descendants. The root's path is the empty string."""
        return _table(rows.ModuleRow, inventory.module_rows(self.module))

    def children(self) -> "pd.DataFrame":
        """The rows of `modules()` for the root's direct children."""
        return _table(rows.ModuleRow, inventory.child_rows(self.module))

    def methods(self) -> "pd.DataFrame":
        """A row per method that `run` can call."""
        return _table(rows.MethodRow, members.methods(self.module))

    def memory(self) -> "pd.DataFrame":
        """The bytes of parameters, buffers, gradients and optimizer state on this process, by device and dtype."""
        return _table(rows.MemoryRow, inventory.memory_rows(self.module, self.optimizer))

    def exclusions(self, /, *inputs: Any, **keywords: Any) -> "pd.DataFrame":
        """What backward would need of a forward on these tensors or MetaInfos, which is run on shapes alone."""
        from explorer.runtime.fake.tracing import record_call  # brings sympy, which `import explorer` should not

        with torch.inference_mode(False), torch.enable_grad(), script.unfused(self.module):
            table = Trace(record_call(self.module, inputs, keywords)).exclusions()
        # A trace's paths start with the model's variable, and `state_dict` names do not.
        return table.assign(module=table.module.str.replace(r"^[^.]*\.?", "", regex=True))

    def watch(self, history: int = 1000) -> Watch:
        """A recorder of the last `history` training steps. It keeps one copy of the trainable parameters."""
        if not isinstance(history, int) or isinstance(history, bool) or history < 1:
            raise ExplorerValueError(f"history must be a whole number of steps from 1 up, not {history!r}.")
        watcher = Watcher(self.module, history)
        model_display.draw_history(self.module, watcher)
        self._watch = Watch(watcher, functools.partial(model_display.redraw, self.module))
        return self._watch

    def history(self) -> "pd.DataFrame":
        """What the latest `watch()` has noted."""
        return self._watch.history() if self._watch else _table(rows.HistoryRow, ())

    def set_parameters(self, values: editing.ParameterValues) -> Self:
        """Overwrite parameters in place: some by name, or all in order. If one does not fit, none is written."""
        editing.set_parameters(self.module, values)
        return self

    def with_parameters(self, values: editing.ParameterValues) -> Self:
        """A `clone()` with these parameters set."""
        return self.clone().set_parameters(values)

    def clone(self) -> Self:
        """A view of a deep copy of the module, without the optimizer."""
        return type(self)(editing.clone(self.module))

    def train(self, mode: bool = True) -> Self:
        """Set the training mode of every module."""
        if not isinstance(mode, bool):
            raise ExplorerTypeError(f"mode must be True or False, not {mode!r}.")
        self.module.train(mode)
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def freeze(self, glob: str = "*") -> Self:
        """Stop the gradients of the parameters whose names match."""
        editing.set_trainable(self.module, glob, False)
        return self

    def unfreeze(self, glob: str = "*") -> Self:
        """Let the parameters whose names match have gradients."""
        editing.set_trainable(self.module, glob, True)
        return self

    def run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method by name, with tensors and Python values in any nesting."""
        return members.method(self.module, method)(*args, **kwargs)

    @classmethod
    def load(cls, path: files.PathLike, requires_grad: bool | None = None, *, trust: bool = False) -> Self:
        """Load a TorchScript archive. That can run code in it, so it needs `trust=True`.

        `requires_grad` freezes or unfreezes every parameter, and None leaves them as they were saved.
        """
        model = cls(files.load_module(path, trust=trust))
        if requires_grad is not None:
            editing.set_trainable(model.module, "*", bool(requires_grad))
        return model

    def save(self, path: files.PathLike) -> None:
        """Write a TorchScript archive. An eager module is compiled for it."""
        write_atomically(files.as_path(path), script.serialise(members.unwrapped(self.module)))

    @classmethod
    def from_function(
        cls, fn: Callable[..., Any], inputs: Any, parameters: exporting.FunctionParameters = None
    ) -> Self:
        """Trace a function into a saveable module that owns `parameters`: a dict by name, a list or a module's.

        The function closes over the parameters, or takes them after its inputs.

        >>> weight = torch.ones(3, 2, requires_grad=True)
        >>> model = Model.from_function(lambda x: x @ weight, (torch.ones(3),), {"weight": weight})
        >>> model.with_parameters([2 * weight]).run("forward", torch.ones(3)).tolist()
        [6.0, 6.0]
        """
        return cls(exporting.from_function(fn, inputs, parameters))

    def define(self, source: str) -> Self:
        """Add methods to a TorchScript module from their source, in which `torch`, `F` and `Tensor` are known."""
        script.define(self.module, source)
        return self

    def dump(self, *, code: bool = True, attributes: bool = True, values: bool = False) -> None:
        """Print the module, with or without its methods' code, its attributes and its tensors' values."""
        print(listing.dump(self.module, code=code, attributes=attributes, values=values))

    def ir(self, method: str = "forward") -> str:
        """The text of the graph that `graph()` reads."""
        module = members.unwrapped(self.module)
        if isinstance(module, torch.fx.GraphModule) and method == "forward":
            return str(module.graph)
        return script.ir(module, method)

    def graph(self, method: str = "forward") -> Trace:
        """A method's TorchScript graph, or a GraphModule's own, read without running it."""
        module = members.unwrapped(self.module)
        own = programs.read(module) if method == "forward" else None
        return Trace(own or torchscript.read(script.scripted(module), method))

    def onnx(self, *inputs: Any) -> "torch.onnx.ONNXProgram":
        """The model in eval mode as ONNX. The result prints, and has `save(path)` and `model_proto`."""
        return exporting.to_onnx(self.module, inputs)

    def __repr__(self) -> str:
        root = inventory.module_rows(self.module)[0]
        count = "lazy" if root.parameters is None else f"{root.parameters:,}"
        return f"<Model {root.type}: {count} parameters>"

    def _repr_mimebundle_(self, **options: Any) -> object:
        if self._widget is None:
            self._widget = model_display.new_widget(self)
        return self._widget._repr_mimebundle_(**options)

    def _tables(self) -> dict[str, "pd.DataFrame"]:
        names = ("parameters", "modules", "buffers", "memory", "attributes", "methods")
        return {name: getattr(self, name)() for name in names}

    def _tensors(self, kind: members.StateKind, stats: bool) -> "pd.DataFrame":
        from explorer.tables.model import tensor_table

        entries = members.state(self.module, kind)
        measured = inventory.stats_rows(entries) if stats else None
        return tensor_table(kind, inventory.tensor_columns(entries, self.optimizer), measured)


def _table(kind: type[_TableRow], found: Iterable[_TableRow]) -> "pd.DataFrame":
    from explorer.tables.model import table  # pandas is slow to import.

    return table(kind, found)
