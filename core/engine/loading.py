"""Starting an engine on a checkpoint's weights."""

from rich import progress
from rich.console import Console
from torch import Tensor

from core.checkpoint.parameters import Parameter
from core.checkpoint.tensors import CheckpointTensors
from core.engine.engine import Engine
from core.model.layers import Model
from core.ops import LoadRequest
from core.selection.selection import Selection


def load_engine(selection: Selection, model: Model) -> Engine:
    """Shows its progress if standard error is a terminal."""
    load = selection.build(LoadRequest(dtype=model.dtype))
    tensors = CheckpointTensors(model.repository, load, selection.device.torch_device)
    tensors.check(model.parameters)
    console = Console(stderr=True)
    with progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("tuning", total=sum(p.nbytes for p in model.parameters))

        def read(parameter: Parameter) -> Tensor:
            bar.update(task, description="loading")
            tensor = tensors.read(parameter)
            bar.advance(task, parameter.nbytes)
            if bar.finished:
                bar.update(task, description="compiling kernels")
            return tensor

        return Engine(selection, model, read)
