"""Further optimizers, losses and LoRA against PyTorch and PEFT, step for step, in float64 on the oracle."""

import functools

import numpy as np
import onnx
import peft
import pytest
import safetensors.numpy
import torch
import transformers
from exports import EPSILON, EXAMPLES, Subject, bert, gpt2, in_torch_order, tokens
from harness import weights_of
from torch.nn import functional

BATCH, STEPS = 6, 12
RUN = {"batch_size": BATCH, "steps": STEPS, "no_shuffle": True, "device": "reference"}
SPREAD = {"accumulate": 2, "replicas": 2, "shard": "weights", "shard_min_elements": 0}


class Tokens(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def encoder():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.BertConfig(
        vocab_size=50, max_position_embeddings=16, layer_norm_eps=EPSILON, pad_token_id=None, **sizes
    )
    return Tokens(transformers.BertModel(config, add_pooling_layer=False)).eval(), tokens(), "contrastive"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(builder):
        subject = Subject.build(builder, torch.float64)
        path = subject.export(tmp_path_factory.mktemp("export") / "model.onnx")
        return subject, path, subject.locate(path)

    def fresh_copy(builder):
        subject, path, places = export(builder)
        return subject.copy(), path, places

    return fresh_copy


def train_in_torch(optimizer, loss_of):
    losses = []
    for step in range(STEPS):
        first = step % -(-EXAMPLES // BATCH) * BATCH
        optimizer.zero_grad()
        loss = loss_of(slice(first, first + BATCH))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_same(onnxfit, losses, tuned, model, places):
    np.testing.assert_allclose(onnxfit.losses, losses, rtol=1e-9)
    ours, theirs = in_torch_order(weights_of(tuned), places), model.state_dict()
    for key in places:
        np.testing.assert_allclose(ours[key], theirs[key], rtol=1e-9, atol=1e-9, err_msg=key)


@pytest.mark.parametrize("plan", [{}, SPREAD], ids=["whole", "spread"])
@pytest.mark.parametrize(
    ("kind", "theirs", "ours"),
    [
        (torch.optim.Adam, {"lr": 1e-3}, {}),
        (torch.optim.Adamax, {"lr": 2e-3}, {}),
        (torch.optim.Adagrad, {"lr": 1e-2}, {}),
        (torch.optim.RMSprop, {"lr": 1e-3}, {}),
        (torch.optim.RMSprop, {"lr": 1e-4, "alpha": 0.9, "momentum": 0.8}, {"rho": 0.9, "momentum": 0.8}),
        (torch.optim.Adadelta, {"lr": 1.0}, {}),
        (torch.optim.Adadelta, {"lr": 0.5, "rho": 0.7, "eps": 1e-5}, {"rho": 0.7, "eps": 1e-5}),
    ],
)
def test_optimizers(onnxfit, exported, kind, theirs, ours, plan):
    subject, path, places = exported(bert)
    losses = train_in_torch(kind(subject.model.parameters(), weight_decay=0.1, **theirs), subject.loss)
    options = RUN | plan | ours | {"optimizer": kind.__name__.lower(), "lr": theirs["lr"], "weight_decay": 0.1}
    tuned = onnxfit.train(path, subject.arrays(), loss="cross-entropy", **options)
    assert_same(onnxfit, losses, tuned, subject.model, places)


def test_rates_for_globs(onnxfit, exported):
    subject, path, places = exported(bert)
    groups = [
        {"params": [value], "lr": 5e-3 if "classifier" in name else 2e-4 if "embeddings" in name else 1e-3}
        for name, value in subject.model.named_parameters()
    ]
    losses = train_in_torch(torch.optim.AdamW(groups, weight_decay=0.1), subject.loss)
    rates = {"lr": 1e-3, "lr_for": ["*classifier*:1", "*embeddings*:2e-4", "*classifier*:5e-3"], "weight_decay": 0.1}
    tuned = onnxfit.train(path, subject.arrays(), loss="cross-entropy", **RUN, **rates)
    assert_same(onnxfit, losses, tuned, subject.model, places)


@pytest.mark.parametrize("plan", [{}, SPREAD], ids=["whole", "spread"])
@pytest.mark.parametrize(("smoothing", "is_weighted"), [(0.1, False), (0, True), (0.2, True)])
@pytest.mark.parametrize(("builder", "classes"), [(bert, 3), (gpt2, 50)])
def test_smoothing_and_class_weights(onnxfit, exported, builder, classes, smoothing, is_weighted, plan):
    subject, path, places = exported(builder)
    # Small ones, so that a batch's weights add up to less than 1.
    weights = torch.linspace(0.001, 0.02, classes, dtype=torch.float64) if is_weighted else None

    def loss_of(rows):
        logits, labels = subject.model(*subject.inputs(rows).values()), subject.data["labels"][rows]
        if builder is gpt2:
            logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return functional.cross_entropy(logits, labels, weights, label_smoothing=smoothing)

    losses = train_in_torch(torch.optim.SGD(subject.model.parameters(), lr=0.05), loss_of)
    options = RUN | plan | {"optimizer": "sgd", "lr": 0.05, "label_smoothing": smoothing}
    options |= {"class_weights": ",".join(map(repr, weights.tolist()))} if is_weighted else {}
    tuned = onnxfit.train(path, subject.arrays(), loss=subject.loss_name, **options)
    assert_same(onnxfit, losses, tuned, subject.model, places)


SGD = {"optimizer": "sgd", "lr": 0.02, "momentum": 0.9}


def check_loss(onnxfit, exported, loss_of, arrays, **options):
    subject, path, places = exported
    losses = train_in_torch(torch.optim.SGD(subject.model.parameters(), lr=0.02, momentum=0.9), loss_of)
    tuned = onnxfit.train(path, subject.arrays() | arrays, **RUN, **SGD, **options)
    assert_same(onnxfit, losses, tuned, subject.model, places)


def named(texts, suffix):
    return {name + suffix: array.numpy() for name, array in texts.items()}


def embed(model, texts, rows, pool="mean"):
    hidden, mask = model(*(x[rows] for x in texts.values())), texts["attention_mask"][rows, :, None]
    return functional.normalize((hidden * mask).sum(1) / mask.sum(1) if pool == "mean" else hidden[:, 0])


@pytest.mark.parametrize("plan", [{}, {"replicas": 3}, {"accumulate": 4}, SPREAD], ids=str)
@pytest.mark.parametrize(("pool", "suffixes"), [("first", ["_pair"]), ("mean", ["_pair", "_negative", "_negative2"])])
def test_contrastive(onnxfit, exported, pool, suffixes, plan):
    subject = (export := exported(encoder))[0]
    others = {suffix: tokens() for suffix in suffixes}

    def loss_of(rows):
        firsts, *candidates = (embed(subject.model, texts, rows, pool) for texts in (subject.data, *others.values()))
        return functional.cross_entropy(firsts @ torch.cat(candidates).T / 0.05, torch.arange(len(firsts)))

    arrays = {name: array for suffix, texts in others.items() for name, array in named(texts, suffix).items()}
    check_loss(onnxfit, export, loss_of, arrays, loss="contrastive", pool=pool, **plan)


@pytest.mark.parametrize("plan", [{}, SPREAD], ids=["whole", "spread"])
def test_cosine(onnxfit, exported, plan):
    subject = (export := exported(encoder))[0]
    seconds, scores = tokens(), torch.rand(EXAMPLES, dtype=torch.float64)

    def loss_of(rows):
        vectors = (embed(subject.model, texts, rows) for texts in (subject.data, seconds))
        return functional.mse_loss(functional.cosine_similarity(*vectors), scores[rows])

    check_loss(onnxfit, export, loss_of, named(seconds, "_pair") | {"labels": scores.numpy()}, loss="cosine", **plan)


@pytest.mark.parametrize("plan", [{}, SPREAD], ids=["whole", "spread"])
def test_dpo(onnxfit, exported, plan):
    subject = (export := exported(gpt2))[0]
    pair = [tokens(), tokens()]
    pair[1]["input_ids"][:, :2] = pair[0]["input_ids"][:, :2]  # The prompt.
    for texts in pair:
        texts["labels"] = texts["input_ids"].masked_fill((texts["attention_mask"] == 0) | (torch.arange(9) < 2), -100)

    def log_probabilities(rows):
        logits = [subject.model(texts["input_ids"][rows], texts["attention_mask"][rows]) for texts in pair]
        surprises = [
            functional.cross_entropy(own[:, :-1].mT, texts["labels"][rows, 1:], reduction="none").sum(1)
            for own, texts in zip(logits, pair, strict=True)
        ]
        return -torch.stack(surprises, 1)

    reference = log_probabilities(slice(None)).detach()

    def loss_of(rows):
        gains = log_probabilities(rows) - reference[rows]
        return -functional.logsigmoid(0.3 * (gains[:, 0] - gains[:, 1])).mean()

    arrays = named(pair[0], "") | named(pair[1], "_pair") | {"reference": reference.numpy()}
    check_loss(onnxfit, export, loss_of, arrays, loss="dpo", dpo_beta=0.3, **plan)


class Ends(Tokens):
    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[:2]


def reader():
    return Ends(transformers.BertForQuestionAnswering(encoder()[0].model.config)).eval(), tokens(), "span"


@pytest.mark.parametrize("plan", [{}, SPREAD], ids=["whole", "spread"])
def test_span(onnxfit, exported, plan):
    subject = (export := exported(reader))[0]
    places = torch.randint(3, (EXAMPLES, 2)).sort().values

    def loss_of(rows):
        """Transformers' own loss, on each text without its padding."""
        texts = zip(subject.data["input_ids"][rows], subject.data["attention_mask"][rows], places[rows], strict=True)
        losses = [
            subject.model.model(ids[None, mask == 1], start_positions=own[:1], end_positions=own[1:]).loss
            for ids, mask, own in texts
        ]
        return torch.stack(losses).mean()

    check_loss(onnxfit, export, loss_of, {"labels": places.numpy()}, loss="span", **plan)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("plan", [{}, SPREAD], ids=["whole", "spread"])
@pytest.mark.parametrize(
    ("builder", "modules", "globs"),
    [
        (bert, ["query", "value"], ["*query*", "*value*"]),
        (bert, ["query", "key", "value", "dense"], []),
        (gpt2, ["c_attn", "c_proj", "c_fc"], []),
    ],
)
def test_lora_follows_peft(onnxfit, exported, tmp_path, builder, modules, globs, plan):
    subject, path, places = exported(builder)
    options = RUN | plan | {"loss": subject.loss_name, "lr": 1e-2, "weight_decay": 0.1}
    options |= {"lora": 4, "lora_alpha": 6, "lora_target": globs}
    onnxfit.train(path, subject.arrays(), **options | {"steps": 0}, adapter_out=tmp_path / "start")
    start = safetensors.numpy.load_file(tmp_path / "start")

    model = peft.get_peft_model(subject.model, peft.LoraConfig(r=4, lora_alpha=6, target_modules=modules))
    layers = {name: layer for name, layer in subject.model.named_modules() if hasattr(layer, "lora_A")}
    assert len(start) == 2 * len(layers)
    for name, layer in layers.items():
        layer.lora_A["default"].weight.data = torch.tensor(start[places[f"{name}.weight"][0] + ".lora_A"])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    losses = train_in_torch(torch.optim.AdamW(trained, lr=1e-2, weight_decay=0.1), subject.loss)

    tuned = onnxfit.train(path, subject.arrays(), **options)
    assert_same(onnxfit, losses, tuned, model.merge_and_unload(), places)
    assert tuned.graph.node == onnx.load(path).graph.node
