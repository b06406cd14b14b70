"""What every task is, and what most have in common."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from onnxfit.reading.augmentation import Augmentation
from onnxfit.reading.columns import ColumnChooser, Columns
from onnxfit.reading.errors import UserError
from onnxfit.reading.examples import Examples
from onnxfit.reading.features import NumberEncoder
from onnxfit.reading.images import ImageEncoder
from onnxfit.reading.job import Job
from onnxfit.reading.media import IMAGE, Arrays, MediaEncoder, content_of, map_rows, stacked
from onnxfit.reading.options import MEDIA_OPTIONS
from onnxfit.reading.sound import SoundEncoder
from onnxfit.reading.table import Rows, Table
from onnxfit.reading.text import TextEncoder
from onnxfit.reading.tokens import TextModel

from ._defaults import Recipe
from ._runner import Runner
from ._scores import Scores

if TYPE_CHECKING:
    from typing_extensions import Self

Encoder = TextEncoder | NumberEncoder | MediaEncoder
Answer = dict[str, Any]


def media_encoder(columns: list[str], table: Table | None, job: Job, *, is_whole: bool = False) -> MediaEncoder:
    """A model that onnxfit has tuned gets its files as it has had them, unless flags say otherwise."""
    kind = ImageEncoder if job.medium_of(table) == IMAGE else SoundEncoder
    if kind.kind in job.tuned_notes and not any(getattr(job.options, name) for name in MEDIA_OPTIONS):
        encoder = kind(**job.tuned_notes[kind.kind] | {"columns": columns})
        return encoder.stretched() if isinstance(encoder, ImageEncoder) and is_whole else encoder
    if kind is ImageEncoder:
        return ImageEncoder.fit(columns, table, job.model, job.options, is_whole=is_whole)
    return SoundEncoder.fit(columns, table, job.model, job.options)


@dataclass
class Task(ABC):
    """How some data is recognised, becomes arrays and is scored, and how a model's outputs become answers.

    An instance holds what was decided on the training data. That is stored with prepared data and with a tuned model.
    """

    name: ClassVar[str] = ""
    losses: ClassVar[tuple[str, ...]]  # The first is the usual one.
    recipe: ClassVar[Recipe]
    usual_length: ClassVar[int] = 512
    usual_columns: ClassVar[tuple[str, ...]] = ("text",)  # Of the inputs, for a model that we have not trained.

    job: Job
    inputs: Encoder
    loss: str
    labels: list[str] = field(default_factory=list)  # Their columns.
    names: list[str] = field(default_factory=list)  # Of the classes, by number.
    fits_model: bool = True  # Whether the model's own last layer gives the labels.
    settings: dict[str, Any] = field(default_factory=dict)  # The task's own, as JSON.
    original_columns: list[str] | None = None  # The training data's names for the inputs, if these have others.

    # Recognising

    @classmethod
    @abstractmethod
    def fits(cls, table: Table, job: Job) -> bool:
        """Whether the user may well mean this task, with this data and this model."""

    @classmethod
    @abstractmethod
    def is_served_by(cls, job: Job) -> bool:
        """Whether the model has this task's outputs already."""

    @classmethod
    def is_usual_for(cls, job: Job) -> bool:
        """Whether it is the first task to think of for such a model."""
        return cls.is_served_by(job)

    @classmethod
    @abstractmethod
    def choose(cls, chooser: ColumnChooser, job: Job) -> Columns: ...

    @classmethod
    def for_data(cls, table: Table, job: Job) -> Self:
        chooser = job.chooser(table)
        columns = cls.choose(chooser, job)
        chooser.account_for_rest()
        task = cls(job, cls.encoder_for(columns.inputs, table, job), job.options.loss or cls.losses[0], columns.labels)
        task.start()
        task.learn(table)
        return task

    @classmethod
    def untrained(cls, job: Job) -> Self:
        task = cls(job, cls.encoder_for(list(cls.usual_columns), None, job), cls.losses[0])
        task.start()
        return task

    @classmethod
    def encoder_for(cls, columns: list[str], table: Table | None, job: Job) -> Encoder:
        return TextEncoder.of(columns, job.text_model, job.options, cls.usual_length)

    def start(self) -> None:  # noqa: B027
        """Takes what the model and the options decide."""

    def learn(self, table: Table) -> None:  # noqa: B027
        """Takes what all the data decides, such as the classes."""

    def calibrate(self, table: Table, *, may_standardize: bool = False) -> None:  # noqa: B027
        """Takes what the held-out rows must not shape."""

    def check(self, table: Table) -> None:  # noqa: B027
        """Rejects rows that training would only find fault with later."""

    def adapt(self, table: Table, *, needs_labels: bool) -> None:
        """Finds the columns anew in a table that has other names for them."""
        if table.has(*self.inputs.columns, *(self.labels if needs_labels else ())):
            return
        chooser = self.job.chooser(table)
        if isinstance(self.inputs, MediaEncoder):
            columns = self.choose(chooser, self.job) if needs_labels else Columns(chooser.files(), self.labels)
            self.inputs.columns, self.labels = columns.inputs, columns.labels
        elif isinstance(self.inputs, NumberEncoder):
            if needs_labels and table.has(*self.inputs.columns):
                self.labels = chooser.finish(chooser.take(*self.inputs.columns), chooser.free).labels
        elif needs_labels:
            columns = self.choose(chooser, self.job)
            self.inputs.columns, self.labels = columns.inputs, columns.labels
        else:
            self.inputs.columns = self.choose_queries(chooser)

    def choose_queries(self, chooser: ColumnChooser) -> list[str]:
        """The columns that `answer` reads, in a table that may have no labels."""
        return chooser.pair() if len(self.query_columns) > 1 else chooser.text()

    # Storing

    @classmethod
    def from_notes(cls, notes: dict[str, Any], names: list[str], job: Job, place: Path) -> Self:
        """The options may give the columns other names."""
        options = job.options
        kind = next(kind for kind in (TextEncoder, NumberEncoder, ImageEncoder, SoundEncoder) if kind.kind in notes)
        inputs, labels = kind(**notes[kind.kind]), notes.get("labels", {})
        own = inputs.columns
        given = [options.text, options.text_pair] if kind is TextEncoder else list(options.features or own)
        if (kind is not TextEncoder and len(given) != len(own)) or any(given[len(own) :]):
            raise UserError(f"{place} was made from {len(own)} input columns, so this needs as many")
        inputs = replace(inputs, columns=[new or old for new, old in zip(given, own, strict=False)] + own[len(given) :])
        if isinstance(inputs, TextEncoder) and inputs.vocabulary != job.text_model.fingerprint():
            raise UserError(f"{place} was made with another tokenizer than {job.text_model.path}. Give --tokenizer.")
        original = notes.get("original_columns", None if inputs.columns == own else own)
        columns = list(options.labels or labels.get("columns", []))
        return cls(
            job,
            inputs,
            notes["loss"],
            columns,
            names,
            labels.get("fits_model", True),
            notes.get("settings", {}),
            original,
        )

    def notes(self) -> dict[str, Any]:
        labels = self.labels and {"columns": self.labels, "fits_model": self.fits_model}
        more = {"labels": labels, "settings": self.settings, "original_columns": self.original_columns}
        # A field that has a default of None is left out then, so that earlier files' notes still equal these.
        optional = {each.name for each in fields(self.inputs) if each.default is None}
        inputs = {key: value for key, value in asdict(self.inputs).items() if value is not None or key not in optional}
        notes = {"task": self.name, "loss": self.loss, self.inputs.kind: inputs}
        return notes | {key: value for key, value in more.items() if value}

    # Making arrays

    @property
    def text(self) -> TextEncoder:
        assert isinstance(self.inputs, TextEncoder)
        return self.inputs

    @property
    def media(self) -> MediaEncoder:
        assert isinstance(self.inputs, MediaEncoder)
        return self.inputs

    @property
    def text_model(self) -> TextModel:
        return self.job.text_model

    def rows_of(self, table: Table) -> Table:
        """The rows that `encode` takes, if the file's are others."""
        return table

    @property
    def classes(self) -> int:
        """Of which each needs its share of the rows."""
        return 0

    def held_out_by(self) -> str:
        """Rows that have one text in this column stay on one side, or the held-out figures would flatter."""
        return self.inputs.columns[0]

    def held_out(self, table: Table, count: int) -> NDArray[np.bool_]:
        column = self.held_out_by()
        keys = np.fromiter(
            (zlib.crc32(ascii(cell).encode()) for rows in table.parts() for cell in rows.raw(column)), np.uint32
        )
        _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        if not isinstance(self.inputs, TextEncoder) or sizes.max() > 2 * count:
            groups, sizes = np.arange(len(keys)), np.ones(len(keys), int)
        order = np.random.default_rng(self.job.options.seed).permutation(len(sizes))
        taken = min(int(np.searchsorted(np.cumsum(sizes[order]), count)) + 1, len(sizes) - 1)
        return np.isin(groups, order[:taken])

    def lacks_labels(self, table: Table) -> bool:
        """Whether `encode` gives only the inputs."""
        return False

    def encode(self, rows: Rows) -> Examples:
        """A task of images or sound has `decode` and `targets` instead."""
        raise NotImplementedError

    def decode(
        self, rows: Rows, row: int, augmentation: Augmentation | None = None, *, needs_inputs: bool = True
    ) -> Arrays:
        """The arrays that come from one example's files."""
        return self.media.load(rows, row, self.job.model, augmentation) if needs_inputs else {}

    def targets(self, rows: Rows) -> Examples:
        """The arrays that come from the table itself."""
        raise NotImplementedError

    @property
    def pads_by_repeating(self) -> bool:
        return False

    def examples(self, table: Table) -> Iterator[Examples]:
        if not isinstance(self.inputs, MediaEncoder):
            yield from map(self.encode, table.parts())
            return
        survey = self.media.survey(table, self.inputs.columns)
        extents = ((rows, self.media.extents(survey.at(rows.places))) for rows in table.parts())
        longest = max(((own.max(), rows.one(int(own.argmax()))) for rows, own in extents), key=lambda each: each[0])[1]
        shapes = {name: array.shape for name, array in self.decode(longest, 0).items()}
        for rows in table.parts():
            yield {**stacked(map_rows(self.decode, rows), shapes, repeats=self.pads_by_repeating), **self.targets(rows)}

    def shown_file(self, rows: Rows, row: int) -> str:
        content = content_of(rows.one(row).raw(self.media.column_in(rows.table, self.inputs.columns))[0])
        return "" if isinstance(content, bytes) else str(content)

    def describe(self) -> list[str]:
        return [self.inputs.describe()]

    # Training

    @property
    def head(self) -> str | None:
        """The --head that the model needs."""
        return None

    def recipe_for_model(self) -> Recipe:
        if isinstance(self.inputs, NumberEncoder):
            return self.recipe.for_tables()
        is_fresh = isinstance(self.inputs, MediaEncoder) and not self.job.model.has_learned
        return self.recipe.from_scratch() if is_fresh else self.recipe

    def options(self) -> dict[str, Any]:
        """Those of `train` that say what is learned."""
        return {"head": self.head, "loss": self.loss}

    def configure(self, config: dict[str, Any]) -> None:  # noqa: B027
        """Changes the config.json of a model that has been given the head."""

    # Using

    def runner(self, path: Path, options: Mapping[str, Any], *, has_new_head: bool = False) -> Runner:
        runner = Runner(self.job, path, options, has_new_head=has_new_head)
        if isinstance(self.inputs, NumberEncoder) and self.inputs.encoding:
            runner.notes = self.notes()
        return runner

    def first_runner(self) -> Runner:
        """Of the model as training will start from it."""
        options = {"head": self.head} | self.job.running
        return self.runner(self.job.model.path, options, has_new_head=bool(options["head"]))

    @abstractmethod
    def score(self, table: Table, runner: Runner) -> Scores: ...

    @property
    def query_columns(self) -> list[str]:
        """What a user gives for one answer."""
        return self.inputs.columns

    @abstractmethod
    def answer(self, rows: Rows, runner: Runner) -> list[Answer]: ...

    @staticmethod
    def show(answer: Answer) -> str:
        """As a line."""
        return str(next(iter(answer.values())))


def describe_head(config: dict[str, Any], kind: str, names: list[str]) -> None:
    """In the words of Transformers."""
    for stale in ("_num_labels", "num_labels", "problem_type", "id2label", "label2id"):
        config.pop(stale, None)
    families = [
        name.split("For")[0].removesuffix("Model").removesuffix("LMHead") for name in config.get("architectures") or []
    ]
    if families:
        config["architectures"] = [f"{families[0]}For{kind}"]
    if names:
        config["id2label"] = dict(enumerate(names))
        config["label2id"] = {name: number for number, name in enumerate(names)}
