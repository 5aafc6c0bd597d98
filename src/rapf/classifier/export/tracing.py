"""From torch's functions to one ONNX graph."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import onnx
import torch
from onnx.helper import make_graph, make_model, make_node, make_tensor_value_info
from torch import Tensor, fx, nn
from torch.fx.experimental.const_fold import split_const_subgraphs
from torch.fx.experimental.proxy_tensor import make_fx

from rapf.errors import RapfError, reason

Head = Callable[[Tensor], tuple[Tensor, ...]]  # from one row of features to each output

_OPSET = 18
_MOST_BYTES = 2**31  # of one ONNX file


@contextmanager
def converting(what: str, remedy: str) -> Iterator[None]:
    """Turn whatever the converters raise into one message, and keep their notes on their own workings quiet."""
    quiet_below = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # torch's outer messages say only at which of its steps it failed
            cause = cause.__cause__
        raise RapfError(f"Could not export {what}: {reason(cause)}. {remedy}") from error
    finally:
        logging.disable(quiet_below)


def encoder_graph(encode: Callable[[Tensor], Tensor], images: Tensor) -> onnx.ModelProto:
    """Return the graph from any number of `images` to their `features`."""
    any_number = ({0: torch.export.Dim.DYNAMIC},)
    graph = _exported(_Function(encode), images, "images", ["features"], any_number)
    graph.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    return graph


def head_graph(head: Head, row: Tensor, outputs: list[str]) -> onnx.ModelProto:
    """Return the graph from any number of rows of `features` to the head's `outputs`.

    The head is traced on one row and run on each in turn, so a method's code may use the number of rows as it likes.
    """
    one = onnx.compose.add_prefix(_exported(_recorded(head, row), row, "features", outputs), "row/")
    each_row = make_node("Scan", ["features"], outputs, body=one.graph, num_scan_inputs=1)
    results = [_batch_of(name, value) for name, value in zip(outputs, one.graph.output, strict=True)]
    graph = make_graph([each_row], "head", [_batch_of("features", one.graph.input[0])], results)
    return make_model(graph, ir_version=one.ir_version, opset_imports=one.opset_import)


def joined(encoder: onnx.ModelProto, head: onnx.ModelProto) -> onnx.ModelProto:
    """Return the graph from `images` to the head's outputs."""
    return onnx.compose.merge_models(encoder, head, [("features", "features")], producer_name="rapf")


def _recorded(head: Head, row: Tensor) -> nn.Module:
    """Record the operations that the head does. Those that the row has no part in become constants."""
    aten = torch.ops.aten
    lacking_in_onnx: dict[Any, Callable[..., Any]] = {
        aten.linalg_solve_triangular.default: _solve_by_inverse,
        aten._cdist_forward.default: lambda a, b, p, _: (a.unsqueeze(-2) - b.unsqueeze(-3)).norm(p, dim=-1),
        aten.searchsorted.Tensor: lambda ordered, values: (ordered < values[..., None]).sum(dim=-1),
        aten.erf.default: lambda x: x.float().erf().double() if x.dtype == torch.float64 else NotImplemented,
        aten._linalg_check_errors.default: lambda *_, **__: None,
    }
    record = make_fx(lambda x: head(x), lacking_in_onnx, _error_on_data_dependent_ops=False)(row)
    _check_no_branch(record.graph)
    record = make_fx(torch.func.functionalize(record), _error_on_data_dependent_ops=False)(row)
    record.graph.eliminate_dead_code()
    folded = split_const_subgraphs(record)
    folded.run_folding()
    return folded


def _check_no_branch(graph: fx.Graph) -> None:
    """A record holds only the branch that its one row took."""
    from_row = set()
    for node in graph.nodes:
        if node.op == "placeholder" or any(source in from_row for source in node.all_input_nodes):
            from_row.add(node)
            if node.target is torch.ops.aten._local_scalar_dense.default:
                raise ValueError("it turns a value from the row into a Python number, as `if` and `.item()` do")


def _solve_by_inverse(
    matrix: Tensor, sides: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """ONNX has no solver, but the inverse of a learned matrix is a constant."""
    if unitriangular:
        matrix = matrix.diagonal_scatter(matrix.new_ones(matrix.shape[:-1]), 0, -2, -1)
    inverse: Tensor = torch.linalg.inv((matrix.triu() if upper else matrix.tril()).double()).to(matrix.dtype)
    return inverse @ sides if left else sides @ inverse


def _exported(module: nn.Module, example: Tensor, name: str, outputs: list[str], shapes: Any = None) -> onnx.ModelProto:
    program = torch.export.export(module.eval(), (example,), dynamic_shapes=shapes, strict=False)
    if (size := sum(array.nbytes for array in (program.state_dict | program.constants).values())) >= _MOST_BYTES:
        raise ValueError(f"it has {size / 1e9:.1f} GB of weights, and one ONNX file holds {_MOST_BYTES / 1e9:.1f} GB")
    exported = torch.onnx.export(
        program, input_names=[name], output_names=outputs, opset_version=_OPSET, dynamo=True, verbose=False
    )
    assert exported is not None
    model = exported.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")  # tracebacks, with this machine's paths
    return model


def _batch_of(name: str, one: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    kind = one.type.tensor_type
    return make_tensor_value_info(name, kind.elem_type, ["batch", *(size.dim_value for size in kind.shape.dim)])


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)
