"""Tiny random members of the model families that people have. Each function gives a model, its data and its loss."""

import torch
import transformers
from exports import EXAMPLES, Logits, tokens
from torch import nn
from torchvision.models import efficientnet as efficientnets
from torchvision.models import mobilenetv3, resnet

CLASSES = 3
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}


class ByKeyword(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, list(names)

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).logits


def classifier(model, inputs, label_shape=()):
    return model, inputs | {"labels": torch.randint(CLASSES, (EXAMPLES, *label_shape))}, "cross-entropy"


def language_model(model, inputs):
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    return model, inputs | {"labels": labels}, "next-token"


def images(size):
    return {"pixel_values": torch.randn(EXAMPLES, 3, size, size)}


def bert():
    config = transformers.BertConfig(vocab_size=50, max_position_embeddings=12, num_labels=CLASSES, **ENCODER)
    inputs = tokens() | {"token_type_ids": torch.randint(2, (EXAMPLES, 9))}
    return classifier(ByKeyword(transformers.BertForSequenceClassification(config), inputs), inputs)


def roberta():
    config = transformers.RobertaConfig(
        vocab_size=51, max_position_embeddings=12, type_vocab_size=1, num_labels=CLASSES, **ENCODER
    )
    inputs = tokens()
    # RoBERTa finds its positions by counting the tokens that are not padding.
    inputs["input_ids"] = (inputs["input_ids"] + 1).masked_fill(inputs["attention_mask"] == 0, config.pad_token_id)
    return classifier(Logits(transformers.RobertaForSequenceClassification(config)), inputs)


def distilbert():
    config = transformers.DistilBertConfig(
        vocab_size=50, max_position_embeddings=12, dim=16, n_layers=1, n_heads=2, hidden_dim=24, num_labels=CLASSES
    )
    return classifier(Logits(transformers.DistilBertForSequenceClassification(config)), tokens())


def gpt2():
    sizes = {"vocab_size": 50, "n_positions": 12, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes)
    return language_model(Logits(transformers.GPT2LMHeadModel(config)), tokens())


def grouped_query_llama():
    sizes = ENCODER | {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, use_cache=False, **sizes))


def llama():
    return language_model(Logits(grouped_query_llama()), tokens())


class Generating(nn.Module):
    """A decoder of one layer with the inputs and outputs that Optimum gives it."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, keys, values):
        cache = transformers.DynamicCache()
        cache.update(keys, values, 0)
        logits = self.model(input_ids, attention_mask, position_ids, past_key_values=cache, use_cache=True).logits
        return logits, cache.layers[0].keys, cache.layers[0].values


def llama_with_cache():
    inputs = tokens()
    mask = inputs["attention_mask"]
    inputs["position_ids"] = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
    inputs |= {f"past_key_values.0.{part}": torch.zeros(EXAMPLES, 2, 0, 8) for part in ("key", "value")}
    return language_model(Generating(grouped_query_llama()), inputs)


def t5(**options):
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, use_cache=False, **options
    )
    inputs = tokens() | {"decoder_input_ids": torch.randint(50, (EXAMPLES, 6))}
    return classifier(ByKeyword(transformers.T5ForConditionalGeneration(config), inputs), inputs, [6])


def t5_eager():
    return t5(attn_implementation="eager")


def whisper():
    stack = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()}
    sizes |= {"vocab_size": 50, "num_mel_bins": 5, "d_model": 16, "max_source_positions": 10, "max_target_positions": 8}
    special = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(use_cache=False, **sizes, **special)
    )
    inputs = {"input_features": torch.randn(EXAMPLES, 5, 20), "decoder_input_ids": torch.randint(1, 50, (EXAMPLES, 6))}
    # Without a mask the decoder looks for packed sequences, with an operator that the older exporter lacks.
    inputs["decoder_attention_mask"] = torch.ones_like(inputs["decoder_input_ids"])
    return classifier(ByKeyword(model, inputs), inputs, [6])


def vit():
    config = transformers.ViTConfig(image_size=12, patch_size=4, num_labels=CLASSES, **ENCODER)
    inputs = images(12)
    return classifier(ByKeyword(transformers.ViTForImageClassification(config), inputs), inputs)


def resnet50():
    model = resnet.ResNet(resnet.Bottleneck, [2, 1, 1, 1], CLASSES, width_per_group=4)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(512, CLASSES)
    return classifier(model, images(20))


def mobilenet_v3():
    block = mobilenetv3.InvertedResidualConfig
    blocks = [
        block(8, 3, 8, 8, use_se=False, activation="RE", stride=1, dilation=1, width_mult=1),
        block(8, 5, 24, 16, use_se=True, activation="HS", stride=2, dilation=1, width_mult=1),
    ]
    return classifier(mobilenetv3.MobileNetV3(blocks, 12, CLASSES), images(20))


def efficientnet():
    block = efficientnets.MBConvConfig
    blocks = [block(1, 3, 1, 8, 8, 1), block(6, 5, 2, 8, 16, 1)]
    return classifier(efficientnets.EfficientNet(blocks, 0.2, num_classes=CLASSES), images(20))


class UNet(nn.Module):
    """It goes up once by a transposed convolution, and once by interpolation."""

    def __init__(self):
        super().__init__()

        def stage(inputs, outputs):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())

        self.down = nn.ModuleList([stage(3, 4), stage(4, 6)])
        self.bottom = stage(6, 8)
        self.enlarge = nn.ModuleList([nn.ConvTranspose2d(8, 6, 2, 2), nn.Upsample(scale_factor=2, mode="bilinear")])
        self.up = nn.ModuleList([stage(12, 6), stage(10, 4)])
        self.head = nn.Conv2d(4, CLASSES, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for enlarge, up in zip(self.enlarge, self.up, strict=True):
            x = up(torch.cat([enlarge(x), skips.pop()], 1))
        return self.head(x)


def unet():
    return classifier(UNet(), images(8), [8, 8])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 6)
        self.lstm = nn.LSTM(6, 5, batch_first=True, bidirectional=True)
        self.head = nn.Linear(10, CLASSES)

    def forward(self, input_ids):
        return self.head(self.lstm(self.embedding(input_ids))[0])


def lstm_tagger():
    return classifier(Tagger(), {"input_ids": tokens()["input_ids"]}, [9])


class Recommender(nn.Module):
    """DLRM: a click is predicted from the dot products between dense features and bags of embeddings."""

    def __init__(self):
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(5, 8), nn.ReLU())
        self.bags = nn.ModuleList([nn.EmbeddingBag(30, 8, mode="sum"), nn.EmbeddingBag(20, 8, mode="mean")])
        self.top = nn.Sequential(nn.Linear(8 + 3, 6), nn.ReLU(), nn.Linear(6, 1))

    def forward(self, dense, items, tags):
        features = torch.stack([self.bottom(dense), self.bags[0](items), self.bags[1](tags)], 1)
        pairs = (features @ features.transpose(1, 2))[:, [1, 2, 2], [0, 0, 1]]
        return self.top(torch.cat([features[:, 0], pairs], 1))


def dlrm():
    data = {
        "dense": torch.randn(EXAMPLES, 5),
        "items": torch.randint(30, (EXAMPLES, 4)),
        "tags": torch.randint(20, (EXAMPLES, 3)),
        "labels": torch.randint(2, (EXAMPLES, 1)).float(),
    }
    return Recommender(), data, "bce"
