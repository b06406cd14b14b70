"""Small models of text in folders, and the Python package's command in this process."""

import json
from pathlib import Path

import numpy as np
import onnx
from harness import Refused, flags
from sketches import sketch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from onnxfit.__main__ import run

MARKS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "</s>", "<user>", "<assistant>", "<system>"]
COLOURS, ANIMALS = ["red", "green", "blue", "pink"], ["cat", "dog", "cow", "hen"]
WORDS = [*MARKS, *COLOURS, *ANIMALS, "the", "is", "what", "which"]
WIDTH = 16
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def ids_of(text):
    return [WORDS.index(word) for word in text.split()]


def weights(seed, **shapes):
    rng = np.random.default_rng(seed)
    return {name: (rng.normal(size=shape) / 3).astype(np.float32) for name, shape in shapes.items()}


SQUARE, TABLE = (WIDTH, WIDTH), (len(WORDS), WIDTH)
CONSTANTS = {"one": np.array([1]), "zero": np.float32(0), "lowest": np.float32(-1e9)}
ATTENTION = (
    "t = Transpose<perm=[0,2,1]>(keys) s = MatMul(q, t) m = Where(seen, s, lowest) p = Softmax(m) c = MatMul(p, values)"
)


def encoder(outputs=f"float[n,l,{WIDTH}] last_hidden_state", end="last_hidden_state = Tanh(r)", **more):
    text = f"""(int64[n,l] input_ids, int64[n,l] attention_mask) => ({outputs}) {{
      x = Gather(table, input_ids) q = MatMul(x, query) keys = MatMul(x, key) values = MatMul(x, value)
      u = Unsqueeze(attention_mask, one) seen = Cast<to=9>(u) {ATTENTION} r = Add(x, c) {end} }}"""
    return sketch(text, **weights(0, table=TABLE, query=SQUARE, key=SQUARE, value=SQUARE, **more), **CONSTANTS)


def decoder(has_cache=True):
    """Causal attention with positions, as Optimum exports it."""
    past = f", float[n,past,{WIDTH}] past_key, float[n,past,{WIDTH}] past_value" * has_cache
    present = f", float[n,all,{WIDTH}] keys, float[n,all,{WIDTH}] values" * has_cache
    append = "keys = Concat<axis=1>(past_key, k) values = Concat<axis=1>(past_value, v)"
    text = f"""(int64[n,l] input_ids, int64[n,all] attention_mask, int64[n,l] position_ids{past})
      => (float[n,l,{len(WORDS)}] logits{present}) {{
      e = Gather(table, input_ids) o = Gather(places, position_ids) x = Add(e, o)
      q = MatMul(x, query) k = MatMul(x, key) v = MatMul(x, value)
      {append if has_cache else "keys = Identity(k) values = Identity(v)"}
      total = Shape<start=1, end=2>(keys) own = Shape<start=1, end=2>(q) size = Concat<axis=0>(own, total)
      full = ConstantOfShape<value=bool[1]{{1}}>(size) gap = Sub(total, own) offset = Squeeze(gap)
      earlier = Trilu<upper=0>(full, offset) u = Unsqueeze(attention_mask, one) real = Cast<to=9>(u)
      seen = And(real, earlier) {ATTENTION} r = Add(x, c) h = Tanh(r) logits = MatMul(h, out) }}"""
    shapes = {
        "table": TABLE,
        "places": (200, WIDTH),
        "query": SQUARE,
        "key": SQUARE,
        "value": SQUARE,
        "out": TABLE[::-1],
    }
    model = sketch(text, **weights(1, **shapes), **CONSTANTS)
    for each in model.graph.node:
        each.name = f"/layers.0/{each.input[1]}/MatMul" if each.output[0] in ("q", "k", "v") else ""
    return model


def second_half(names=("shared", "query", "key", "value"), transposed=False):
    """A decoder for `encoder`, with the same table. It attends to the encoder's result."""
    table, query, key, value = names
    text = f"""(int64[n,l] encoder_attention_mask, int64[n,d] input_ids, float[n,l,{WIDTH}] encoder_hidden_states)
      => (float[n,d,{len(WORDS)}] logits) {{
      x = Gather({table}, input_ids) w = {"Transpose" if transposed else "Identity"}({query}) q = MatMul(x, w)
      keys = MatMul(encoder_hidden_states, {key}) values = MatMul(encoder_hidden_states, {value})
      u = Unsqueeze(encoder_attention_mask, one) seen = Cast<to=9>(u) {ATTENTION} r = Add(x, c) h = Tanh(r)
      logits = MatMul(h, out) }}"""
    stored = weights(2, **dict.fromkeys(names[1:], SQUARE), out=TABLE[::-1]) | {table: weights(0, table=TABLE)["table"]}
    return sketch(text, **stored | ({query: stored[query].T} if transposed else {}), **CONSTANTS)


def save_folder(folder, files, *, marks=True, **configs):
    """`files` has models by their paths, and `configs` the content of JSON files by their stems."""
    folder = Path(folder)
    for name, model in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / name)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(MARKS)
    if marks:
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))
    for stem, content in configs.items():
        (folder / f"{stem}.json").parent.mkdir(exist_ok=True)
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


def save_encoder(**configs):
    return save_folder("base", {"onnx/model.onnx": encoder()}, config={"architectures": ["TinyModel"]}, **configs)


def save_chat_model(has_cache=True, template=TEMPLATE):
    settings = {"eos_token": "</s>", "chat_template": template}
    return save_folder("base", {"model.onnx": decoder(has_cache)}, marks=False, tokenizer_config=settings)


def save_rows(rows, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


class Command:
    def __init__(self, capture):
        self.capture, self.stdout, self.stderr = capture, "", ""

    def __call__(self, *words, **options):
        status = run([*map(str, words), *flags(options)])
        self.stdout, self.stderr = self.capture.readouterr()
        if status == 2:
            raise Refused(self.stderr)
        assert status == 0, self.stderr
        return self.stdout

    def train(self, rows, **options):
        """From base/ to tuned/. Returns each metric before and after."""
        data = rows if isinstance(rows, str) else save_rows(rows)
        self("train", "base", **{"data": data, "out": "tuned/", "lr": 0.03, "epochs": 20, "threads": 1} | options)
        return {words[0]: (float(words[1]), float(words[3])) for words in map(str.split, self.stdout.splitlines())}

    def prepare(self, rows, **options):
        self("prepare", "base", data=rows if isinstance(rows, str) else save_rows(rows), out="data.npz", **options)
        with np.load("data.npz") as arrays:
            return dict(arrays)

    def predict(self, *inputs, model="tuned", **options):
        return [json.loads(line) for line in self("predict", model, *inputs, json=True, **options).splitlines()]

    def eval(self, data="data.jsonl", model="tuned", **options):
        return json.loads(self("eval", model, data=data, json=True, **options))
