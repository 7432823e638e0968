"""`recurrent_attention`, against the gallery and the node tests of ONNX's `LinearAttention`."""

import numpy as np
import pytest
import torch

import arrayattn as aa
from tests.compare import assert_close
from tests.states.cases import busy_case

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnx.backend.test.case.node.linear_attention")  # which registers its cases
Runner = pytest.importorskip("onnx.backend.test.runner").Runner

CASES = {
    case.name: case
    for case in onnx.backend.test.case.node._NodeTestCases
    if [node.op_type for node in case.model.graph.node] == ["LinearAttention"]
}
INPUTS = ("query", "key", "value", "past_state", "decay", "beta")


@pytest.mark.parametrize("name", ["gla", "deltanet", "gated_deltanet", "kda"])
def test_it_is_the_gallerys_rule_with_a_scale(name):
    call = busy_case(name)
    q, k, v = (call.args[x] for x in "qkv")
    named = {"log_decay" if x == "g" else x: call.args[x] for x in call.rule.operands}
    wrt = [*named, "initial_state"]
    options = named | call.options | {"return_state": True, "wrt": wrt}
    results, pullback = aa.vjp(aa.recurrent_attention, q * 5**0.5, k, v, **options)
    cotangents = [
        call.cotangent(x, y.shape) for x, y in zip(["out", "state"], results, strict=True)
    ]
    dq, *others = pullback(cotangents)
    found = [*results, dq * 5**0.5, *others]
    for x, (result, expected) in zip(found, call.expected.items(), strict=True):
        assert_close(x, expected, 1e-12, name=result)


def tensor(x):
    if x.dtype.name == "bfloat16":
        return torch.from_numpy(x.astype(np.float32)).bfloat16()
    return torch.from_numpy(x)


def our_call(given, settings):
    """The operator's packed heads as views with ours."""
    key_heads = settings["kv_num_heads"]
    heads = settings.get("v_num_heads") or key_heads

    def split(x, count):
        return x.unflatten(2, (count, x.shape[2] // count)).transpose(1, 2)

    counts = (settings["q_num_heads"], key_heads, heads)
    data = [split(given[name], count) for name, count in zip(INPUTS, counts, strict=False)]
    options = {"scale": settings.get("scale") or None, "initial_state": given.get("past_state")}
    if (decay := given.get("decay")) is not None:
        options["log_decay"] = decay.mT if decay.shape[2] == heads else split(decay, heads)
    if "beta" in given:
        options["beta"] = given["beta"].mT
    return data, options


def test_the_cases_were_found():
    assert len(CASES) >= 25


@pytest.mark.parametrize("impl", ["portable", "fused"])
@pytest.mark.parametrize("name", CASES)
def test_onnx_case(name, impl):
    case, ((inputs, outputs),) = CASES[name], CASES[name].data_sets
    (node,) = case.model.graph.node
    settings = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
    names = [role for role, used in zip(INPUTS, node.input, strict=False) if used]
    data, options = our_call(dict(zip(names, map(tensor, inputs), strict=True)), settings)

    def after(tokens):
        by_token = {x: y[:, :, :tokens] for x, y in options.items() if x in ("log_decay", "beta")}
        own = options | by_token | {"return_state": True, "impl": impl}
        return aa.recurrent_attention(*(x[:, :, :tokens] for x in data), **own)

    length = data[0].shape[2]
    out, state = after(length)
    found = [out.transpose(1, 2).flatten(2), state]
    if len(outputs) == 3:  # the state after each token
        found.append(torch.stack([after(n)[1] for n in range(length + 1)], 1)[:, 1:])
    for x, expected in zip(found, outputs, strict=True):
        ours = x.float().numpy().astype(expected.dtype)
        Runner.assert_similar_outputs([expected], [ours], case.rtol, case.atol)
