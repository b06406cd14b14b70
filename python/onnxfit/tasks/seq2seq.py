"""Writing a text for a text, with an encoder and a decoder, as in translating or summarising."""

from __future__ import annotations

from collections.abc import Iterator

from onnxfit.reading.columns import ColumnChooser, Columns
from onnxfit.reading.errors import UserError
from onnxfit.reading.examples import IGNORED_LABEL, Examples, Ids, Sequences
from onnxfit.reading.job import Job
from onnxfit.reading.media import Arrays
from onnxfit.reading.table import Rows, Table

from ._defaults import Recipe
from ._generation import generate, generation_settings, padded
from ._runner import Runner
from ._task import Answer
from ._writing import Writing

PAIRS = (
    *(
        (source, target)
        for source in ("source", "input", "text", "article", "document", "dialogue")
        for target in ("target", "output", "summary", "highlights")
    ),
    *(
        ("src", "tgt"),
        ("sourcetext", "targettext"),
        ("inputtext", "targettext"),
        ("prompt", "completion"),
        ("question", "answer"),
        ("mr", "ref"),
    ),
)


class SequenceToSequence(Writing):
    name = "seq2seq"
    losses = ("cross-entropy",)
    recipe = Recipe(lr=8e-4, epochs=3, batch_size=16, dropout=0.1)
    usual_length = 512

    @classmethod
    def fits(cls, table: Table, job: Job) -> bool:
        return cls.is_served_by(job)

    @classmethod
    def is_served_by(cls, job: Job) -> bool:
        return job.model.has_encoder and job.takes_text

    @classmethod
    def choose(cls, chooser: ColumnChooser, job: Job) -> Columns:
        return chooser.source_and_target(PAIRS)

    def start(self) -> None:
        model = self.job.model
        if not model.has_encoder:
            raise UserError(f"{model.path} has no encoder with a decoder. For a decoder alone, use --task chat.")
        self.settings["start"] = generation_settings(self.job).get("decoder_start_token_id")
        if not isinstance(self.settings["start"], int):
            raise UserError(
                f"{model.folder.root}: no config.json there has a decoder_start_token_id. Download it with the model."
            )

    def sources(self, rows: Rows) -> list[Ids]:
        return [each.ids for each in self.text.tokenize(rows.strings(self.inputs.columns[0]), self.text_model)]

    def encode(self, rows: Rows) -> Examples:
        model, length = self.text_model, self.text.max_length
        targets = model.frontend(text_target=rows.strings(self.labels[0]), verbose=False)["input_ids"]
        # A text that is cut short loses its end mark, or it would teach the model to stop there.
        self.text.cut += sum(len(ids) > length for ids in targets)
        targets = [(ids if model.end in (None, *ids[-1:]) else [*ids, model.end])[:length] for ids in targets]
        decoder = model.arrays([[self.settings["start"], *ids[:-1]] for ids in targets], for_decoder=True)
        return (
            model.arrays(self.sources(rows)) | decoder | {"labels": Sequences(targets, IGNORED_LABEL, axis="decoder")}
        )

    def describe(self) -> list[str]:
        return [*super().describe(), f'Targets: "{self.labels[0]}".']

    def shown(self, rows: Rows) -> Iterator[tuple[str, str]]:
        return zip(rows.strings(self.inputs.columns[0]), rows.strings(self.labels[0]), strict=True)

    def answer(self, rows: Rows, runner: Runner) -> list[Answer]:
        prompts, sources = [[self.settings["start"]]] * len(rows), self.sources(rows)

        def inputs(some: slice) -> Arrays:
            return padded(self.text_model.arrays(sources[some]), runner.width_for(max(map(len, sources[some]))))

        return [{"text": text.strip()} for text in generate(self.job, runner, prompts, inputs)]
