"""Other libraries' softmax attention on a CPU, on one thread. Their telemetry is turned off."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ._libraries import Array, require

# Each takes torch's q, k and v, reads them in place, and gives a function for the output.
Attention = Callable[[], Array]


def torch_attention(tensors: Sequence[Array], causal: bool) -> Attention:
    sdpa = require("torch").nn.functional.scaled_dot_product_attention
    return lambda: sdpa(*tensors, is_causal=causal)


def openvino_attention(tensors: Sequence[Array], causal: bool) -> Attention:
    # Importing OpenVINO would send a report. Without this package, it uses a stub that sends none.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    openvino, torch = require("openvino"), require("torch")
    core, narrow = openvino.Core(), tensors[0].dtype == torch.bfloat16
    if narrow and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise NotImplementedError("OpenVINO has no bfloat16 on this processor")
    kind, shape = openvino.Type.bf16 if narrow else openvino.Type.f32, list(tensors[0].shape)
    inputs = [openvino.opset13.parameter(shape, kind) for _ in tensors]
    attention = openvino.opset13.scaled_dot_product_attention(*inputs, causal=causal)
    settings = {
        "INFERENCE_NUM_THREADS": 1,
        "NUM_STREAMS": 1,
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_PRECISION_HINT": kind,
    }
    model = core.compile_model(openvino.Model([attention], inputs), "CPU", settings)
    request, out = model.create_infer_request(), torch.empty_like(tensors[0])

    def shared(x: Array) -> Array:
        return openvino.Tensor((x.view(torch.int16) if narrow else x).numpy(), shape, kind)

    for index, x in enumerate(tensors):
        request.set_input_tensor(index, shared(x))
    request.set_output_tensor(shared(out))
    return lambda: (request.infer(share_outputs=True), out)[1]


def onnxruntime_session(
    operator: str,
    inputs: list[str],
    outputs: list[str],
    feed: dict[str, Array],
    settings: dict[str, Any],
) -> Any:
    """For one of its own operators, on float32 arrays."""
    if os.environ.get("ARRAYATTN_INSTRUCTION_SET"):
        raise NotImplementedError("ONNX Runtime cannot be held to an instruction set")
    runtime, onnx = require("onnxruntime"), require("onnx")
    runtime.disable_telemetry_events()  # for the Windows builds that ignore ORT_DISABLE_TELEMETRY
    make, kind = onnx.helper, onnx.TensorProto.FLOAT
    graph = make.make_graph(
        [make.make_node(operator, inputs, outputs, domain="com.microsoft", **settings)],
        operator,
        [make.make_tensor_value_info(name, kind, x.shape) for name, x in feed.items()],
        [make.make_tensor_value_info(name, kind, None) for name in outputs],
    )
    opsets = [make.make_opsetid("", 21), make.make_opsetid("com.microsoft", 1)]
    model = make.make_model(graph, opset_imports=opsets, ir_version=10)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def onnxruntime_attention(tensors: Sequence[Array], causal: bool) -> Attention:
    """Its own MultiHeadAttention, which takes the heads side by side."""
    torch = require("torch")
    if tensors[0].dtype != torch.float32:
        raise NotImplementedError("ONNX Runtime has no bfloat16 attention on a CPU")
    batch, heads, length, width = tensors[0].shape
    arrays = [x.transpose(1, 2).reshape(batch, length, -1).numpy() for x in tensors]
    feed = dict(zip("qkv", arrays, strict=True))
    settings = {"num_heads": heads, "unidirectional": int(causal)}
    session = onnxruntime_session("MultiHeadAttention", list(feed), ["out"], feed, settings)

    def attend() -> Array:
        (out,) = session.run(None, feed)
        return torch.from_numpy(out).view(batch, length, heads, width).transpose(1, 2)

    return attend


PEERS = {
    "openvino": openvino_attention,
    "onnxruntime": onnxruntime_attention,
    "torch": torch_attention,
}
