"""Trains with Transformers' Trainer, TRL or sentence-transformers, given the flags that onnxfit chose."""

from __future__ import annotations

import argparse
from typing import Any

import datasets
import torch
import transformers as hf


class Peer:
    """Each kind of task is a method that gives its trainer."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.rows = datasets.Dataset.from_json(options.data)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(options.source)

    def arguments(self, **more: object) -> dict[str, Any]:
        options = self.options
        best = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
        return {
            "output_dir": options.out,
            "use_cpu": True,
            "bf16": False,
            "seed": options.seed,
            "learning_rate": options.lr,
            "per_device_train_batch_size": options.batch_size,
            "per_device_eval_batch_size": options.batch_size,
            "num_train_epochs": options.epochs,
            "lr_scheduler_type": options.schedule,
            "warmup_steps": options.warmup,
            "weight_decay": options.weight_decay,
            "max_grad_norm": options.clip_norm,
            "metric_for_best_model": options.monitor,
            "save_only_model": True,
            "report_to": "none",
            **(best if options.keep_best else {"save_strategy": "no"}),
            **more,
        }

    def split(self, rows: datasets.Dataset) -> dict[str, Any]:
        if not self.options.held_out:
            return {"train_dataset": rows}
        parts = rows.train_test_split(self.options.held_out, seed=self.options.seed)
        return {"train_dataset": parts["train"], "eval_dataset": parts["test"]}

    def trainer(self, model: Any, encode: Any, collator: Any = None, **more: object) -> hf.Trainer:  # noqa: ANN401
        options, groups = self.options, []
        for name, weight in model.named_parameters():
            is_head = options.lr_for and name.startswith("classifier.")
            rate = float(options.lr_for.split(":")[1]) if is_head else options.lr
            groups.append({"params": [weight], "lr": rate, "weight_decay": options.weight_decay * (weight.ndim > 1)})

        def accuracy(outputs: hf.EvalPrediction) -> dict[str, float]:
            is_right = outputs.predictions.argmax(-1) == outputs.label_ids
            return {"accuracy": is_right[outputs.label_ids >= 0].mean()}

        return hf.Trainer(
            model,
            hf.TrainingArguments(**self.arguments(**more)),
            collator,
            **self.split(self.rows.map(encode, remove_columns=self.rows.column_names)),
            processing_class=self.tokenizer,
            optimizers=(torch.optim.AdamW(groups, fused=True), None),
            compute_metrics=accuracy if options.keep_best and options.monitor == "accuracy" else None,
        )

    def classification(self) -> hf.Trainer:
        names = sorted(set(self.rows["category"]))
        model = hf.AutoModelForSequenceClassification.from_pretrained(
            self.options.source, id2label=dict(enumerate(names))
        )
        return self.trainer(
            model,
            lambda row: {**self.tokenizer(row["text"]), "labels": names.index(row["category"])},
            train_sampling_strategy="group_by_length",
        )

    def tagging(self) -> hf.Trainer:
        names = sorted({tag for tags in self.rows["tags"] for tag in tags})

        def encode(row: dict[str, Any]) -> dict[str, Any]:
            tokens = self.tokenizer(row["tokens"], is_split_into_words=True)
            words = tokens.word_ids()
            labels = [
                -100 if word in (None, before) else names.index(row["tags"][word])
                for before, word in zip([None, *words], words, strict=False)
            ]
            return {**tokens, "labels": labels}

        model = hf.AutoModelForTokenClassification.from_pretrained(self.options.source, id2label=dict(enumerate(names)))
        return self.trainer(model, encode, hf.DataCollatorForTokenClassification(self.tokenizer))

    def spans(self) -> hf.Trainer:
        def encode(row: dict[str, Any]) -> dict[str, Any]:
            tokens = self.tokenizer(row["question"], row["context"], truncation="only_second", max_length=384)
            first, text = row["answers"][0]["answer_start"], row["answers"][0]["text"]
            start, end = (tokens.char_to_token(place, sequence_index=1) for place in (first, first + len(text) - 1))
            start, end = (start, end) if start and end else (0, 0)
            return {**tokens, "start_positions": start, "end_positions": end}

        return self.trainer(hf.AutoModelForQuestionAnswering.from_pretrained(self.options.source), encode)

    def seq2seq(self) -> hf.Trainer:
        model = hf.AutoModelForSeq2SeqLM.from_pretrained(self.options.source)
        collator = hf.DataCollatorForSeq2Seq(self.tokenizer, model)
        return self.trainer(model, lambda row: self.tokenizer(row["mr"], text_target=row["ref"]), collator)

    def embedding(self) -> hf.Trainer:
        import sentence_transformers as st

        model = st.SentenceTransformer(self.options.source)
        model.max_seq_length = 512
        arguments = st.SentenceTransformerTrainingArguments(**self.arguments(batch_sampler="no_duplicates"))
        loss = st.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
        return st.SentenceTransformerTrainer(model, arguments, **self.split(self.rows), loss=loss)

    def chat(self) -> hf.Trainer:
        import peft
        import trl

        roles = {"prompt": "user", "completion": "assistant"}
        rows = self.rows.map(lambda row: {name: [{"role": role, "content": row[name]}] for name, role in roles.items()})
        lora = peft.LoraConfig(r=self.options.lora, lora_alpha=self.options.lora, target_modules="all-linear")
        model = hf.AutoModelForCausalLM.from_pretrained(self.options.source, dtype=torch.float32)
        arguments = trl.SFTConfig(**self.arguments(gradient_checkpointing=False))
        return trl.SFTTrainer(model, arguments, **self.split(rows), processing_class=self.tokenizer, peft_config=lora)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name in ("kind", "source", "data", "out", "--lr-for", "--schedule"):
        parser.add_argument(name)
    for name in ("--seed", "--held-out", "--batch-size", "--epochs", "--warmup", "--lora"):
        parser.add_argument(name, type=int, default=0)
    for name in ("--lr", "--weight-decay", "--clip-norm"):
        parser.add_argument(name, type=float)
    parser.add_argument("--keep-best", action="store_true")
    parser.add_argument("--monitor", default="loss")
    # The heads, the losses and the dropout are those of the peer's classes.
    options = parser.parse_known_args()[0]
    hf.set_seed(options.seed)
    peer = Peer(options)
    trainer = getattr(peer, options.kind)()
    trainer.train()
    (trainer.model.merge_and_unload() if options.lora else trainer.model).save_pretrained(options.out)
    peer.tokenizer.save_pretrained(options.out)


if __name__ == "__main__":
    main()
