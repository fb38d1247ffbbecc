"""Which of a model's matrices are rounded to which precision, under `quantize`."""

from flax import nnx

from specjax.kernels.backend import Backend
from specjax.models.layers import Linear

BYTES = {"int8": 1.0, "int4": 0.6}  # For each weight of a large model, on average.


def precisions(model: nnx.Module, quantize: str, backend: Backend) -> dict[str, str]:
    """Returns "int8" or "int4" for each weight that is rounded, by its path.

    Under int4, the LM head, convolutions and attention's values stay in int8: they are few, and do
    the most harm. An accelerator joins the values to the queries and keys, so there they are int4.
    """
    sensitive = {"head", "conv1", "conv2"} | (set() if backend.straight_line else {"value"})
    return {
        ".".join(map(str, (*path, "weight"))): "int8" if sensitive & {*path[-1:]} else quantize
        for path, node in nnx.iter_graph(model)
        if isinstance(node, Linear) and quantize != "none"
    }
