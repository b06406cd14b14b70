"""Limits that are only reached by doing the work, which takes seconds."""

import pytest
from capped import cap, parse, refusal


def loop(depth, count, step):
    """Carries "v" + depth to "w" + depth, by a step from the next depth's "v" to its "w"."""
    i, go, more, v, w = (f"{name}{depth + 1}" for name in ("i", "go", "more", "v", "w"))
    body = f"b (int64 {i}, bool {go}, float[] {v}) => (bool {more}, float[] {w}) {{ {more} = Identity({go}) {step} }}"
    return f'w{depth} = Loop({count}, "", v{depth}) <body = {body}>'


RANGES = "end = Add(i1, long) r = Range(zero, end, one) s = ReduceSum(r) f = Cast<to=1>(s) w1 = Add(v1, f)"
LOOPS = {
    "nested": loop(0, "many", loop(1, "many", "w2 = Neg(v2)")),
    "nested around one that never runs": loop(0, "many", loop(1, "many", loop(2, "zero", "w3 = Neg(v3)"))),
    "a long range in each turn": loop(0, "many", RANGES),
}


@pytest.mark.parametrize("case", LOOPS)
def test_loops_that_multiply_are_refused(onnxfit, case):
    cap(onnxfit, megabytes=1500, seconds=30)
    model = parse(f"v0 = Identity(x) {LOOPS[case]} y = Identity(w0)", many=10_000, long=2**22, zero=0, one=1)
    assert "more than 2000000 nodes" in refusal(onnxfit, model)
