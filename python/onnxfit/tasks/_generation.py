"""Greedy decoding. Shapes stay the same from token to token, since each new one would compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxfit.reading.examples import Examples, Ids, Sequences
from onnxfit.reading.job import Job
from onnxfit.reading.media import Arrays

from ._runner import Runner

PROMPTS_AT_ONCE = 8
USUAL_NEW_TOKENS = 128
MOST_TRANSCRIBED_TOKENS = 224

Step = Callable[[list[list[int]]], NDArray[Any]]  # From the texts so far to the logits of their next tokens.


def padded(examples: Examples, width: int) -> dict[str, NDArray[Any]]:
    return {name: x.padded(range(len(x)), width) if isinstance(x, Sequences) else x for name, x in examples.items()}


def recomputing(job: Job, runner: Runner, sources: Arrays | None) -> Step:
    """For a graph that has no cache, or one that cannot be told which entries are empty."""
    model, fixed, halves = job.text_model, sources or {}, runner.halves
    decoder = halves[1] if halves else runner.model
    if halves:
        masks = [fixed[port.name] for port in job.model.inputs if port.role == "mask" and port.name in fixed]
        fixed = {"encoder_hidden_states": next(iter(halves[0].predict(fixed).values()))}
        fixed |= {"encoder_attention_mask": masks[0]} if masks else {}

    def step(texts: list[list[int]]) -> NDArray[Any]:
        arrays = model.arrays(texts, for_decoder=bool(model.decoder_ports))
        batch = padded(arrays, runner.width_for(max(map(len, texts))))
        if halves:
            batch = {name if name in decoder.inputs else name.removeprefix("decoder_"): x for name, x in batch.items()}
        logits = decoder.predict(fixed | batch, runner.output)[runner.output]
        return logits[range(len(texts)), [len(text) - 1 for text in texts]]

    return step


class Cache:
    """Keys and values of a fixed capacity, whose empty entries the mask hides."""

    @staticmethod
    def suits(job: Job) -> bool:
        """Positions must not follow from the cache's length, which is no longer the text's."""
        model, mask = job.model, job.text_model.ports.get("mask")
        caches = [port for port in model.all_inputs if port.role == "cache"]
        if (
            model.has_encoder
            or mask is None
            or not caches
            or len(caches) != len(model.outputs) - 1
            or job.text_model.fixed_length
        ):
            return False
        is_plain = all(port.facts["example_axis"] == 0 and port.facts["token_axis"] for port in caches)
        return is_plain and (mask.facts["only_counted"] or any(port.role == "positions" for port in model.all_inputs))

    def __init__(self, job: Job, runner: Runner, texts: list[list[int]], capacity: int) -> None:
        self.runner, self.capacity, self.ports = runner, capacity, job.text_model.ports
        self.caches = [port for port in job.model.all_inputs if port.role == "cache"]
        self.positions = [port for port in job.model.all_inputs if port.role == "positions"]
        self.presents = [port.name for port in job.model.outputs if port.name != runner.output]
        # Fused attention writes behind the entries that its mask counts. Any other graph appends to the cache.
        self.is_appended = not self.ports["mask"].facts["only_counted"]
        # The prompts' last tokens wait for the first step, so that no logits are computed for the others.
        starts = [text[:-1] or text for text in texts]
        outputs = runner.model.predict(
            padded(job.text_model.arrays(starts), runner.width_for(max(map(len, starts)))), self.presents
        )
        self.entries = {}
        for port, present in zip(self.caches, self.presents, strict=True):
            given = np.moveaxis(outputs[present], axis := port.facts["token_axis"], 1)
            entries = np.zeros((len(texts), capacity, *given.shape[2:]), given.dtype)
            for row, count in enumerate(len(text) - 1 for text in texts):
                entries[row, slice(capacity - count, None) if self.is_appended else slice(count)] = given[row, :count]
            self.entries[port.name] = np.moveaxis(entries, 1, axis)

    def __call__(self, texts: list[list[int]]) -> NDArray[Any]:
        lengths = np.array([[len(text)] for text in texts])
        is_real = np.arange(self.capacity, -1, -1) < lengths if self.is_appended else np.arange(self.capacity) < lengths
        values = {
            "ids": [text[-1:] for text in texts],
            "mask": is_real != self.ports["mask"].facts["marks_padding"],
            "token types": 0 * lengths,
        }
        batch = {port.name: np.asarray(values[role], port.stored_dtype) for role, port in self.ports.items()}
        batch |= {port.name: (lengths - 1).astype(port.stored_dtype) for port in self.positions}
        outputs = self.runner.model.predict(batch | self.entries, [self.runner.output, *self.presents])
        for port, present in zip(self.caches, self.presents, strict=True):
            newest = (slice(None),) * port.facts["token_axis"] + (slice(-self.capacity, None),)
            self.entries[port.name] = outputs[present][newest]
        return outputs[self.runner.output][:, -1]


def generation_settings(job: Job) -> dict[str, Any]:
    folder = job.model.folder
    settings: dict[str, Any] = folder.settings("genai_config.json").get("model", {})
    return settings | folder.settings("config.json") | folder.settings("generation_config.json")


def generate(
    job: Job, runner: Runner, prompts: Sequence[Ids], sources: Callable[[slice], Arrays] | None = None
) -> list[str]:
    """What follows each prompt. `sources` gives an encoder's inputs for some of them."""
    model, settings = job.text_model, generation_settings(job)
    ends = {model.end, *np.ravel(settings.get("eos_token_id") or []).tolist()}
    never, not_first = (settings.get(key) or [] for key in ("suppress_tokens", "begin_suppress_tokens"))
    written = []
    for first in range(0, len(prompts), PROMPTS_AT_ONCE):
        texts = [list(prompt) for prompt in prompts[first : first + PROMPTS_AT_ONCE]]
        longest = max(map(len, texts))
        count = min(
            job.options.max_new_tokens or (USUAL_NEW_TOKENS if job.takes_text else MOST_TRANSCRIBED_TOKENS),
            (model.fixed_length or model.position_limit() or 1 << 30) - longest,
        )
        if Cache.suits(job):
            step: Step = Cache(
                job, runner, texts, min(runner.width_for(longest + count), (runner.longest or 1 << 30) - 1)
            )
        else:
            step = recomputing(job, runner, sources(slice(first, first + PROMPTS_AT_ONCE)) if sources else None)
        answers: list[list[int]] = [[] for _ in texts]
        is_done = np.zeros(len(texts), bool)
        for turn in range(count):
            logits = step(texts).copy()
            logits[:, never if turn else never + not_first] = -np.inf
            for row, token in enumerate(logits.argmax(-1).tolist()):
                is_done[row] |= token in ends
                texts[row].append(token)
                answers[row] += [] if is_done[row] else [token]
            if is_done.all():
                break
        written += model.tokenizer.decode_batch(answers)
    return written
