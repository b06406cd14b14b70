"""Small transformers in the forms that a split must see through, in float64 unless asked otherwise."""

import numpy as np
from harness import declare, make_model, node
from replica_models import EXAMPLES

TOKENS, VOCABULARY, HEADS, DEPTH = 5, 37, 4, 3
WIDTH = HEADS * DEPTH


class Sketch:
    """Each call adds a node, named like its output, and returns that name."""

    def __init__(self, dtype):
        self.dtype, self.nodes, self.weights, self.rng = dtype, [], {}, np.random.default_rng(3)

    def __call__(self, op, *inputs, name=None, **attributes):
        name = name or f"{op}_{len(self.nodes)}"
        self.nodes.append(node(op, [self.operand(x) for x in inputs], [name], name=name, **attributes))
        return name

    def operand(self, x):
        if isinstance(x, str):
            return x
        name = f"constant_{len(self.weights)}"
        self.weights[name] = np.array(x, self.dtype if isinstance(x, float) else None)
        return name

    def weight(self, name, *shape):
        self.weights[name] = self.rng.normal(size=shape, scale=0.4).astype(self.dtype)
        return name

    def linear(self, name, x, rows, columns):
        product = self("MatMul", x, self.weight(name, rows, columns), name=f"{name}.product")
        return self("Add", product, self.weight(f"{name}.bias", columns))

    def norm(self, name, x):
        return self("LayerNormalization", x, self.weight(name, WIDTH), self.weight(f"{name}.bias", WIDTH))

    def attention(self, name, x, groups, fused):
        sizes = [WIDTH, groups * DEPTH, groups * DEPTH]
        if fused:
            whole, ends = self.linear(f"{name}.qkv", x, WIDTH, sum(sizes)), np.cumsum(sizes)
            parts = [self("Slice", whole, [end - size], [end], [2]) for size, end in zip(sizes, ends, strict=True)]
        else:
            parts = [self.linear(f"{name}.{part}", x, WIDTH, size) for part, size in zip("qkv", sizes, strict=True)]
        q, k, v = (self("Transpose", self("Reshape", each, [0, 0, -1, DEPTH]), perm=[0, 2, 1, 3]) for each in parts)
        repeated = (self("Expand", self("Unsqueeze", each, [2]), [1, 1, HEADS // groups, 1, 1]) for each in (k, v))
        k, v = (self("Reshape", each, [0, HEADS, TOKENS, DEPTH]) for each in repeated)
        scores = self("Mul", self("MatMul", q, self("Transpose", k, perm=[0, 1, 3, 2])), 0.5)
        masked = self("Where", np.tril(np.ones((TOKENS, TOKENS), bool)), scores, -1e9)
        mixed = self("Transpose", self("MatMul", self("Softmax", masked), v), perm=[0, 2, 1, 3])
        return self.linear(f"{name}.out", self("Reshape", mixed, [0, 0, WIDTH]), WIDTH, WIDTH)

    def mlp(self, name, x, gated):
        hidden = self("Tanh", self.linear(f"{name}.up", x, WIDTH, 22))
        if gated:
            hidden = self("Mul", hidden, self.linear(f"{name}.gate", x, WIDTH, 22))
        return self.linear(f"{name}.down", hidden, 22, WIDTH)


def decoder(dtype=np.float64, *, layers=2, groups=HEADS, fused=False, gated=False, tied=True, batch="n"):
    """A language model whose vocabulary no mesh divides, with a skip connection from its first layer to its end."""
    s = Sketch(dtype)
    x = embedded = s(
        "Add", s("Gather", s.weight("table", VOCABULARY, WIDTH), "input_ids"), s.weight("at", TOKENS, WIDTH)
    )
    for i in range(layers):
        x = s("Add", x, s.attention(f"{i}.attention", s.norm(f"{i}.first", x), groups, fused))
        x = s("Add", x, s.mlp(f"{i}.mlp", s.norm(f"{i}.second", x), gated))
    x = s.norm("last", s("Add", x, embedded))
    s("MatMul", x, s("Transpose", "table") if tied else s.weight("projection", WIDTH, VOCABULARY), name="y")
    inputs, outputs = (
        [declare("input_ids", [batch, TOKENS], np.int64)],
        [declare("y", [batch, TOKENS, VOCABULARY], dtype)],
    )
    # Negative ids count from the table's end.
    ids = s.rng.integers(-VOCABULARY, VOCABULARY, size=(EXAMPLES, TOKENS))
    labels = np.where(s.rng.random(ids.shape) < 0.2, -100, ids % VOCABULARY)
    return make_model(s.nodes, inputs, outputs, s.weights), {"input_ids": ids, "labels": labels}


FORMS = {
    "plain": {},
    "fused": {"fused": True, "tied": False},
    "grouped": {"groups": 2, "gated": True},
    "fused_and_grouped": {"groups": 2, "fused": True},
}
