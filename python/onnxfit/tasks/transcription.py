"""The text that a recording or a picture holds, by CTC or by an encoder with a decoder."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxfit import _native
from onnxfit.reading.columns import LABEL_NAMES, ColumnChooser, Columns
from onnxfit.reading.errors import UserError, quoted
from onnxfit.reading.examples import IGNORED_LABEL, Examples, Sequences
from onnxfit.reading.job import Job
from onnxfit.reading.media import SOUND, Arrays, map_rows, stacked
from onnxfit.reading.sound import SoundEncoder
from onnxfit.reading.table import Rows, Table

from ._alphabet import Alphabet
from ._defaults import Recipe
from ._generation import generate, generation_settings, recomputing
from ._labelled import TRANSCRIPT_NAMES
from ._runner import Runner
from ._scores import Scores, edit_distance, softmax
from ._task import Answer, Encoder, Task, describe_head, media_encoder

CLIPS_FOR_LANGUAGE = 16


def spoken(text: str) -> str:
    """Without the letter case and the punctuation, which cannot be heard."""
    kept = (
        " " if unicodedata.category(x)[0] == "P" and x != "'" else x for x in text.replace("\u2019", "'").casefold()
    )
    return " ".join("".join(kept).split())


class Transcription(Task):
    name = "transcription"
    losses = ("ctc", "cross-entropy")
    recipe = Recipe(lr=5e-5, epochs=3, batch_size=8, least_steps=100, head_lr=2e-3)
    usual_columns = ("file",)

    @classmethod
    def fits(cls, table: Table, job: Job) -> bool:
        chooser = job.chooser(table)
        if not job.medium_of(table) or len(chooser.with_files()) > 1:
            return False
        return bool(job.options.text or chooser.usual(TRANSCRIPT_NAMES)) or cls.is_served_by(job)

    @classmethod
    def is_served_by(cls, job: Job) -> bool:
        model = job.model
        has_frames = len(model.output.shape) == 3 and model.output.role not in ("features", None)
        return model.medium_port is not None and (model.has_encoder or has_frames)

    @classmethod
    def choose(cls, chooser: ColumnChooser, job: Job) -> Columns:
        files = chooser.files()
        given = chooser.labels or chooser.take(job.options.text, flag="--text")
        usual = chooser.usual((*TRANSCRIPT_NAMES, *LABEL_NAMES)) or chooser.free
        return Columns(files, given or chooser.only(usual, "the texts", "--text"))

    @classmethod
    def encoder_for(cls, columns: list[str], table: Table | None, job: Job) -> Encoder:
        return media_encoder(columns, table, job)

    @property
    def has_decoder(self) -> bool:
        return self.job.model.has_encoder

    @property
    def is_spoken(self) -> bool:
        return self.media.medium == SOUND

    @cached_property
    def alphabet(self) -> Alphabet:
        return Alphabet(self.names, self.settings["blank"])

    def text_column(self, table: Table) -> str:
        return table.names[-1] if table.path.is_dir() else self.labels[0]

    def texts(self, rows: Rows) -> list[str]:
        return rows.strings(self.text_column(rows.table))

    # Setting up

    def start(self) -> None:
        model, options = self.job.model, self.job.options
        self.loss = "cross-entropy" if self.has_decoder else "ctc"
        if options.loss not in (None, self.loss):
            raise UserError(f"{model.folder.shown} learns to transcribe by --loss {self.loss}")
        if self.has_decoder:
            self.settings["prompt"] = self.prompt_for(options.language)
            return
        output = model.output
        classes = output.shape[output.facts["class_axis"] or -1] if len(output.shape) == 3 else None
        earlier = self.job.tuned_notes.get("settings", {})
        if "blank" in earlier and not options.alphabet:
            alphabet: Alphabet | None = Alphabet(model.tuned_names, earlier["blank"])
        elif options.alphabet == "new" or output.role == "features" or not classes:
            alphabet = None
        elif not (alphabet := Alphabet.of_model(model, options.alphabet, classes)) and model.has_learned:
            raise UserError(
                f"nothing shows which symbols {model.folder.shown} writes. Give them with --alphabet FILE, or give "
                "--alphabet new for a last layer with the data's own."
            )
        self.names, self.settings["blank"] = (alphabet.symbols, alphabet.blank) if alphabet else ([], 0)

    @cached_property
    def languages(self) -> dict[str, int]:
        """Of a decoder that is told which to write, as Whisper is."""
        settings = generation_settings(self.job)
        known = settings.get("lang_to_id", {}) if settings.get("is_multilingual", True) else {}
        return {mark.strip("<|>"): number for mark, number in known.items()}

    def prompt_for(self, language: str | None) -> list[int] | None:
        """None if it depends on a language that is not known yet."""
        settings = generation_settings(self.job)
        start = settings.get("decoder_start_token_id")
        if not isinstance(start, int):
            raise UserError(f"{self.job.model.folder.root}: no config.json there has a decoder_start_token_id")
        if self.languages and language not in (None, *self.languages):
            raise UserError(f'--language "{language}" is not among the model\'s: {quoted(self.languages)}')
        if self.languages and not language:
            return None
        told = [self.languages[language], settings["task_to_id"]["transcribe"]] if language and self.languages else []
        return [start, *told, *filter(None, [settings.get("no_timestamps_token_id")])]

    def hear_languages(self, examples: list[Arrays], runner: Runner) -> NDArray[np.float64]:
        """The probability of each language, for each example."""
        start = generation_settings(self.job)["decoder_start_token_id"]
        logits = [recomputing(self.job, runner, stacked([example]))([[start]]) for example in examples]
        return softmax(np.concatenate(logits)[:, list(self.languages.values())])

    def learn(self, table: Table) -> None:
        model, options = self.job.model, self.job.options
        if self.has_decoder and self.settings["prompt"] is None:
            if _native.is_launched():
                raise UserError("under a launcher, the model cannot listen for the language. Give --language.")
            runner, rows = self.first_runner(), table.start
            some = np.unique(np.linspace(0, len(rows) - 1, CLIPS_FOR_LANGUAGE).astype(int)).tolist()
            shares = self.hear_languages([self.media.load(rows, row, model) for row in some], runner).mean(0)
            if shares.max() < 0.5:
                raise UserError(f"{table.path}: the model cannot tell the language. Give --language, such as en.")
            options.notice(f"Language: {(language := list(self.languages)[shares.argmax()])} (--language).")
            self.settings["prompt"] = self.prompt_for(language)
        if not self.has_decoder and not self.names:
            texts = (" ".join(text.split()) for rows in table.parts() for text in self.texts(rows))
            self.names = ["", *sorted({symbol for text in texts for symbol in unicodedata.normalize("NFC", text)})]
            classes = model.output.shape[model.output.facts["class_axis"] or -1]
            self.fits_model = classes == len(self.names) and model.output.role != "features" and not model.has_learned

    def check(self, table: Table) -> None:
        """A text must not go on where its file is cut, and CTC needs a frame for each of its symbols."""
        survey, media = self.media.survey(table, self.inputs.columns), self.media
        if not self.has_decoder:
            shape = self.first_runner().shape_of(media.load(table.start, 0, self.job.model))
            frames = shape[0] if shape[-1] == len(self.names) else shape[-1]
            density = (frames + 1) / media.extents(survey.at(table.start.places[:1]))[0]
        for rows in table.parts():
            facts, column = survey.at(rows.places), media.column_in(table, self.inputs.columns)
            for row in np.flatnonzero(media.is_cut(facts)).tolist() if isinstance(media, SoundEncoder) else ():
                complaint = f"it lasts {facts[row, 0]:.1f} s, of which the model would hear only a part. Split it."
                raise rows.fault(row, column, f"{quoted([self.shown_file(rows, row)])}: {complaint}")
            extents = media.extents(facts)
            for row, spelt in enumerate([] if self.has_decoder else self.spelt(rows)):
                if len(spelt) + sum(a == b for a, b in pairwise(spelt)) >= density * extents[row]:
                    complaint = (
                        "its text has more symbols than the model has frames for it. Check that they belong together."
                    )
                    raise rows.fault(row, column, f"{quoted([self.shown_file(rows, row)])}: {complaint}")

    # Making arrays

    def spelt(self, rows: Rows) -> list[list[int]]:
        spelt = []
        for row, text in enumerate(self.texts(rows)):
            try:
                spelt.append(self.alphabet.spell(text, is_spoken=self.is_spoken))
            except ValueError as error:
                raise rows.fault(row, self.text_column(rows.table), str(error)) from None
        return spelt

    def targets(self, rows: Rows) -> Examples:
        if not self.has_decoder:
            return {"labels": Sequences(self.spelt(rows), IGNORED_LABEL, axis="decoder")}
        model, prompt, texts = self.text_model, self.settings["prompt"], self.texts(rows)
        if prompt[1:]:  # Whisper begins each text with a space, and has its marks in the prompt.
            written = [
                each.ids for each in model.tokenizer.encode_batch([f" {x}" for x in texts], add_special_tokens=False)
            ]
        else:
            written = [each.ids for each in model.tokenizer.encode_batch(texts)]
        whole: list[list[Any]] = [[*prompt, *ids, *[model.end] * (ids[-1:] != [model.end])] for ids in written]
        limit = model.position_limit()
        for row in (row for row, ids in enumerate(whole) if limit and len(ids) > limit):
            raise rows.fault(row, rows.table.names[-1], "its text is longer than the model can write. Split it.")
        labels = Sequences([ids[1:] for ids in whole], IGNORED_LABEL)
        return model.arrays([ids[:-1] for ids in whole]) | {"labels": labels}

    def describe(self) -> list[str]:
        how = "tokens" if self.has_decoder else f"{len(self.alphabet.numbers)} symbols, by CTC"
        return [*super().describe(), f"Texts: {quoted(self.labels)}, as {how}."]

    @property
    def head(self) -> str | None:
        return None if self.fits_model else f"classifier:{len(self.names)}"

    def options(self) -> dict[str, Any]:
        return super().options() | {"ctc_blank": self.settings.get("blank") or None}

    def configure(self, config: dict[str, Any]) -> None:
        describe_head(config, "CTC", self.names)
        config |= {"vocab_size": len(self.names), "pad_token_id": self.settings["blank"]}

    # Using

    def frames(self, examples: list[Arrays], runner: Runner) -> list[NDArray[Any]]:
        """With the classes last."""
        outputs = runner.each(examples, keeps_positions=True)
        return [output if output.shape[-1] == len(self.names) else output.T for output in outputs]

    def write(self, examples: list[Arrays], runner: Runner) -> list[str]:
        if not self.has_decoder:
            return [self.alphabet.read_off(scores.argmax(-1).tolist()) for scores in self.frames(examples, runner)]
        prompts = [self.settings["prompt"]] * len(examples)
        if prompts[0] is None:
            prompts = [
                self.prompt_for(list(self.languages)[i]) for i in self.hear_languages(examples, runner).argmax(1)
            ]
        return [text.strip() for text in generate(self.job, runner, prompts, lambda some: stacked(examples[some]))]

    def pieces(self, rows: Rows, row: int) -> list[Arrays]:
        """A recording that is longer than the model takes is heard a piece at a time."""
        media = self.media
        if not isinstance(media, SoundEncoder) or not media.longest:
            return [media.load(rows, row, self.job.model)]
        samples = media.samples(rows, row)
        return [
            media.arrays(samples[first:], self.job.model) for first in range(0, max(len(samples) - 1, 1), media.longest)
        ]

    def answer(self, rows: Rows, runner: Runner) -> list[Answer]:
        if not self.has_decoder and not self.names:
            raise UserError(f"{self.job.model.folder.shown} has no alphabet yet. Train it first, or give --alphabet.")
        pieces = map_rows(self.pieces, rows)
        texts = iter(self.write([piece for own in pieces for piece in own], runner))
        return [{"text": " ".join(next(texts) for _ in own)} for own in pieces]

    def score(self, table: Table, runner: Runner) -> Scores:
        scores, tallies = Scores(), np.zeros(6)
        for rows in table.parts():
            for row, (text, answer) in enumerate(zip(self.texts(rows), self.answer(rows, runner), strict=True)):
                pair: Sequence[str] = [
                    spoken(x) if self.is_spoken else " ".join(x.split()) for x in (text, answer["text"])
                ]
                words = [each.split() for each in pair]
                own = [edit_distance(*words), len(words[0]), edit_distance(*pair), len(pair[0]), pair[0] == pair[1], 1]
                tallies += own
                if own[2]:
                    scores.note(
                        own[2] / max(own[3], 1), rows.places[row], self.shown_file(rows, row), text, answer["text"]
                    )
        wer, cer, exact_match = tallies[::2] / np.maximum(tallies[1::2], 1)
        rates = {"wer": wer, "cer": cer}
        scores.metrics = (rates if self.is_spoken else dict(reversed(rates.items()))) | {"exact_match": exact_match}
        return scores
