"""Give random bodies to both tracers. Each must give NumPy's results, or be clearly refused.

    python -m tests.stress.fuzz_rules [score] [state] [--seconds S] [--seed N] [--case K]

An accepted body runs on the CPU kernel and on the portable path, with every gradient, and some are
also decoded. `--gpu` adds an emulator. `--case` repeats one, with its source and its traceback.
"""

import itertools
import linecache
import math
import pickle
import random
import re
import sys
import traceback
import types
import warnings
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np

import arrayattn as aa
from arrayattn._rules.tape import RuleError
from arrayattn_backends import tiles
from arrayattn_backends.cpu import pairwise as cpu
from tests.backends import Backend
from tests.gpu.conftest import EMULATORS
from tests.libraries import LIBRARIES
from tests.literal_rules import Judge, on_numbers, over_pairs, over_tokens
from tests.rules import random_rules as draw
from tests.rules.rule_calls import RuleCall
from tests.states.state_calls import StateCall
from tests.stress import rule_bodies
from tests.stress.fuzzing import parser_for, run_cases
from tests.stress.rules_on_emulators import FAR, check_emulated

CASE_SECONDS, EMULATED_CASE_SECONDS = 5, 60  # of processor time
BACKENDS = [Backend(LIBRARIES["numpy"], impl) for impl in ("fused", "portable")]
FILE = "<body>"
# NumPy refuses these. We do what Python does with its own numbers, or never need the value.
BEYOND_NUMPY = (
    "numpy boolean (subtract|negative)|ufunc 'positive'|negative integer powers"
    "|Cannot cast ufunc|non-broadcastable output|inplace matrix multiplication|Output operand 0"
    "|int too large|out of bounds for int8|ufunc '(bitwise_.*|invert)' not supported"
)


class Refused(Exception):
    """Clearly, with this message."""


def function_of(source):
    """In a module, so that an error can quote its line and pickle can find it."""
    module = sys.modules["fuzzed_rule"] = types.ModuleType("fuzzed_rule")
    vars(module).update(np=np, math=math)
    linecache.cache[FILE] = (len(source), None, source.splitlines(keepends=True), FILE)
    exec(compile(source, FILE, "exec"), vars(module))
    return module.rule


def is_deliberate(error):
    """Whether we raised it on purpose, or Python or NumPy did about the body's own line."""
    frames = traceback.extract_tb(error.__traceback__)
    last = [x for x in frames if x.filename == FILE or "arrayattn" in x.filename][-1]
    return last.filename == FILE or last.line.startswith("raise") or type(error) is OverflowError


def defined(decorator, source, is_valid=False):
    try:
        rule = sys.modules["fuzzed_rule"].rule = decorator(function_of(source))
    except RuleError as error:
        cause = error.__cause__ or error
        if not is_deliberate(cause):
            raise cause from None
        assert f'File "{FILE}"' in str(error), "a refusal has no line"  # noqa: PT017
        is_allowed = not is_valid or "400 steps" in str(error)
        assert is_allowed or isinstance(cause, ArithmeticError), f"a valid body: {cause}"
        raise Refused(str(cause)) from None
    assert pickle.loads(pickle.dumps(rule)) is rule
    return rule


def judge_of(body, first_call, literal, inputs):
    """None if NumPy has no result. An operand's type is only known, and refused, in a call."""
    try:
        first_call()
    except TypeError as error:
        if not (is_deliberate(error) and str(error).startswith("rule was given")):
            raise
        raise Refused(str(error)) from None
    try:
        return Judge(literal, inputs, body.has_slipped)
    except (TypeError, ValueError, OverflowError) as error:
        if not re.search(BEYOND_NUMPY, str(error)):
            raise
        return None


def decoded(rng, rule, arguments, token_axes, impl):
    """In random pieces, between which the state is pickled."""
    state, length, parts = aa.DecodeState(), arguments["q"].shape[2], []
    cuts = sorted({0, length, max(length - 1, 0), *rng.choices(range(length), k=3)})
    for start, stop in itertools.pairwise(cuts):
        given = {n: x for n, x in arguments.items() if n != "initial_state" or not start}
        for name, axis in token_axes.items():
            if np.ndim(given.get(name)):
                given[name] = given[name].take(range(start, stop), axis)
        found = aa.decode(rule, state, *map(given.pop, "qkv"), **given, impl=impl)
        parts.append(found[0] if isinstance(found, tuple) else found)
        state = pickle.loads(pickle.dumps(state))
    return {"out": np.concatenate(parts, axis=2)}


def score_operand(rng, arrays, name, kind, shape):
    if kind == "batch":
        return draw.random_operand(arrays, "head", name[0], (1, shape[0], 1, 1))
    x = np.asarray(draw.random_operand(arrays, kind.replace("span", "key"), name[0], shape))
    if kind == "span":
        return x / 4
    return x.item() if not x.ndim and rng.random() < 0.5 else x


def score_case(rng, arrays, show):
    far, decodes, softmax, jumps = (rng.random() < x for x in (0.06, 0.25, 0.75, 0.5))
    keys = rng.randint(FAR, 300) if far else rng.choice([2, 5, 9, 17, 70])
    queries = keys if far or decodes or rng.random() < 0.6 else rng.randint(1, keys)
    shape = (1, 1, queries, keys) if far else (rng.randint(1, 2), rng.randint(1, 2), queries, keys)
    offered = ["head", "batch", "query", "key", "lag"]
    offered += ["pair"] * (not decodes) + ["span"] * (keys < 70)
    drawn = enumerate(rng.choices(offered, k=rng.randrange(4)))
    kinds = {f"{'f' if x == 'span' else rng.choice('ffib')}{n}": x for n, x in drawn}
    body = rule_bodies.score_body(rng, kinds, softmax=softmax, jumps=jumps, far=far)
    show(body.source, kinds)
    rule = defined(aa.score_rule(softmax=softmax, **kinds), body.source, not body.has_slipped)

    arguments = draw.random_data(arrays, shape, 4, same_width=rng.random() < 0.5)
    arguments |= {x: score_operand(rng, arrays, x, kind, shape) for x, kind in kinds.items()}
    if rng.random() < 0.7:
        timed = rule.recording.reads("lag") and not far
        arguments |= draw.random_options(
            arrays, shape, timed=timed, softmax=softmax, decodable=decodes
        )
    if "span" in kinds.values():  # each query needs a place among the keys
        arguments.pop("query_start", None)
    arguments |= {"causal": True} if decodes else {}
    show({name: getattr(x, "shape", x) for name, x in arguments.items()})
    call = RuleCall(None, kinds, arguments, softmax, rule)
    literal = partial(over_pairs, function_of(on_numbers(body.source)), call)
    if not (judge := judge_of(body, partial(rule, **arguments), literal, call.inputs)):
        return call, None

    token_axes = {x: -1 for x, kind in kinds.items() if kind in ("query", "key", "span")}
    token_axes |= dict.fromkeys("qkv", 2) | dict.fromkeys(["key_mask", "times", "query_times"], -1)
    # Float64 operands beside float32 data take a road of their own.
    narrow = arguments | {x: arguments[x].astype(np.float32) for x in "qkv"}
    for backend in BACKENDS:
        found = call.run(backend, "float64")
        judge.results(backend.impl, found)
        judge.gradients(
            backend.impl, found, dict(zip(("out", "lse"), call.cotangents(), strict=True))
        )
        if decodes:
            judge.results("decoding", decoded(rng, rule, arguments, token_axes, backend.impl))
        if not (body.has_slipped or jumps):
            out = rule(**narrow | {"return_lse": False}, impl=backend.impl)
            judge.results(f"{backend.impl} float32", {"out": out}, "float32")
    return call, judge


def state_case(rng, arrays, show):
    body, kinds = rule_bodies.state_body(rng), rule_bodies.STATE_KINDS
    show(body.source)
    rule = defined(aa.state_rule(**kinds), body.source)

    batch, heads, length = rng.choice([(1, 1, 1), (2, 1, 3), (1, 2, 4)] * 4 + [(1, 1, 51)])
    width, value_width = rng.choice([(3, 3), (4, 4), (2, 5), (5, 3), (17, 2), (1, 2), (3, 1)])
    tokens = (batch, heads, length)
    q, k, a = arrays.standard_normal((3, *tokens, width)) * 0.7 * width**-0.5
    v, b = arrays.standard_normal((2, *tokens, value_width))
    g = np.where(arrays.random(tokens) < 0.2, -np.inf, -arrays.random(tokens))
    flag, m, n = (arrays.random(x) < 0.6 for x in (tokens, k.shape, v.shape))
    h, t = rng.choice([0.3, arrays.uniform(-1, 1, heads)]), arrays.uniform(-1, 1, tokens)
    call = StateCall.of(rule, [q, k, v, h, t, flag, a, b[0], g, m[:, :1], n])
    if rng.random() < 0.1:  # no declaration says which operands are boolean
        call = call.but(**rng.choice([{"a": a > 0, "b": b > 0}, {"m": m * 0.75}, {"t": t > 0}]))
    if rng.random() < 0.7:
        call = call.with_initial_state()
    if rng.random() < 0.3:
        call = call.but(key_mask=arrays.random((batch, length)) < 0.8)
    if rng.random() < 0.25:
        call = call.but(segments=np.cumsum(arrays.random((batch, length)) < 0.2, axis=1))
    arguments = call.args | call.options
    show({name: getattr(x, "shape", x) for name, x in arguments.items()})
    literal = partial(over_tokens, function_of(body.source), call)
    if not (judge := judge_of(body, partial(rule, **arguments), literal, call.variables)):
        return call, None

    cotangents = {name: call.cotangent(name, x.shape) for name, x in judge.expected.items()}
    token_axes = {x: -1 if kind == "token" else -2 for x, kind in call.kinds.items() if x != "h"}
    decodes = "segments" not in arguments and rng.random() < 0.25
    for backend in BACKENDS:
        found = call.run(backend, "float64")
        judge.results(backend.impl, found)
        judge.gradients(backend.impl, found, cotangents)
        judge.results(f"{backend.impl} float32", call.run(backend, "float32", None), "float32")
        if decodes:
            axes = token_axes | {"key_mask": -1}
            judge.results("decoding", decoded(rng, rule, arguments, axes, backend.impl))
    return call, judge


TARGETS = {"score": score_case, "state": state_case}


def attempt(target, seed, case, show=lambda *_: None, gpu=None):
    """Whether it was "matched", "refused" or "undecided", and why. A fault is raised."""
    rng = random.Random(f"{target} {seed} {case}")
    with (  # so that a few hundred tokens are enough for tiles to be skipped
        mock.patch.multiple(cpu, _WORK_TO_HIDE=0, _WORK_TO_FADE=0),
        mock.patch.multiple(tiles, _SHORTEST_SIDE=64, _LONGEST_SIDE=64),
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=SyntaxWarning),
    ):
        try:
            call, judge = TARGETS[target](rng, np.random.default_rng(rng.getrandbits(64)), show)
        except Refused as refusal:
            return "refused", str(refusal).splitlines()[0]
        if judge and gpu:
            judge.doubts += check_emulated(gpu, call, BACKENDS)
    doubts = judge.doubts if judge else ["NumPy has no result"]
    return ("undecided", doubts[0]) if doubts else ("matched", "")


def fuzz(target, options):
    """The number of faults."""
    limit = EMULATED_CASE_SECONDS if options.gpu else CASE_SECONDS
    outcomes, faults = run_cases(partial(attempt, gpu=options.gpu), target, options, limit, shown=8)
    if options.reasons:
        reasons = Counter(f"{outcome} {reason[:90]}" for outcome, reason in outcomes.elements())
        for reason, count in sorted(reasons.items()):
            print(f"{count:7} {reason}")
    totals = Counter(outcome for outcome, _ in outcomes.elements())
    summary = ", ".join(f"{totals[x]} {x}" for x in ("matched", "undecided", "refused"))
    print(f"{target}: {summary}, {faults} faults", flush=True)
    return faults


def main():
    parser = parser_for(__doc__, TARGETS, seconds=30)
    parser.add_argument("--gpu", choices=EMULATORS)
    parser.add_argument("--reasons", action="store_true", help="count each refusal and doubt")
    options = parser.parse_args()
    targets = options.targets or TARGETS
    if options.case is None:
        return sum(fuzz(x, options) for x in targets) > 0
    for name in targets:
        print(*attempt(name, options.seed, options.case, print, options.gpu))
    return False


if __name__ == "__main__":
    sys.exit(main())
