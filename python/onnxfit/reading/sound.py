"""From sound files to a model's input: the samples, or what its feature extractor makes of them."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .augmentation import Augmentation
from .errors import UserError, import_extra
from .media import SOUND, Arrays, MediaEncoder, opened
from .model import Model
from .options import Options
from .processors import family_of, feature_extractor, find_settings
from .table import Rows, Table

SHORTEST_SECONDS = 0.1  # A model's first layers need some samples to look at.


@contextmanager
def open_sound(file: io.BytesIO) -> Iterator[Any]:
    soundfile = import_extra("soundfile", "audio", "reading sound")
    try:
        with soundfile.SoundFile(file) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise ValueError(error.error_string) from error


def read_samples(file: io.BytesIO) -> tuple[NDArray[np.float32], int]:
    """The mean of its channels, and its rate."""
    with open_sound(file) as sound:
        samples = sound.read(dtype="float32", always_2d=True).mean(1)
        if not samples.size or not np.isfinite(samples).all():
            raise ValueError("it has samples that are NaN or infinite" if samples.size else "it has no samples")
        return samples, sound.samplerate


def declared_rate(model: Model, settings: dict[str, Any]) -> int | None:
    sources = (settings, model.metadata, model.folder.settings("config.json"))
    rates = (str(source.get(key)) for source in sources for key in ("sampling_rate", "sample_rate"))
    return next((int(rate) for rate in rates if rate.isdecimal() and int(rate) > 0), None)


@dataclass
class SoundEncoder(MediaEncoder):
    kind: ClassVar[str] = "sound"
    medium: ClassVar[str] = SOUND
    noun: ClassVar[str] = "sound"

    rate: int
    extractor: dict[str, Any] | None = None  # The settings of Transformers' own.
    window: int | None = None  # The number of samples that the model always gets.
    longest: int | None = None  # Or the most.

    @staticmethod
    def examine(file: io.BytesIO) -> Sequence[float]:
        samples, rate = read_samples(file)
        return len(samples) / rate, rate

    @staticmethod
    def fit(columns: list[str], table: Table | None, model: Model, options: Options) -> SoundEncoder:
        port = model.medium_port
        path, settings = find_settings(model, options)
        extractor = settings if family_of(settings) else None
        if not port or (not extractor and (len(port.shape) < 2 or sum(size != 1 for size in port.shape[1:]) != 1)):
            raise UserError(
                f"{model.path} takes {', '.join(map(str, model.inputs))}, and not samples. Put the "
                "preprocessor_config.json of its feature extractor beside it, or save the arrays with numpy.savez."
            )
        if path:
            options.notice(f"Preprocessor: {path}")
        rate = declared_rate(
            model, {"sampling_rate": feature_extractor(extractor).sampling_rate} if extractor else settings
        )
        if extractor and options.sample_rate not in (None, rate):
            raise UserError(f"--sample-rate is {options.sample_rate}, but {path} is for {rate}")
        facts = SoundEncoder.survey(table, columns).facts if table else np.zeros((0, 2))
        rate = options.sample_rate or rate
        if not rate and (model.has_learned or not len(facts)):
            raise UserError(f"nothing shows at what rate {model.folder.shown} takes sound. Give --sample-rate.")
        encoder = SoundEncoder(columns, rate or int(facts[:, 1].min()), extractor)
        if extractor:
            encoder.window = getattr(feature_extractor(extractor), "n_samples", None)
        elif None not in port.shape[1:]:
            encoder.window = max(size or 1 for size in port.shape[1:])
        encoder.longest = encoder.window or (round(options.max_seconds * encoder.rate) if options.max_seconds else None)
        return encoder

    def extents(self, facts: NDArray[np.float64]) -> NDArray[np.float64]:
        least = self.window or SHORTEST_SECONDS * self.rate
        return np.asarray(np.clip(facts[:, 0] * self.rate, least, self.longest))

    def is_cut(self, facts: NDArray[np.float64]) -> NDArray[np.bool_]:
        return facts[:, 0] * self.rate > (self.longest or np.inf) + 1

    def samples(self, rows: Rows, row: int) -> NDArray[np.float32]:
        with opened(rows, row, self.column_in(rows.table, self.columns), self.noun) as file:
            samples, rate = read_samples(file)
        if rate != self.rate:
            samples = import_extra("soxr", "audio", "resampling").resample(samples, rate, self.rate)
        return samples

    def arrays(self, samples: NDArray[np.float32], model: Model) -> Arrays:
        port = model.medium_port
        assert port is not None
        samples = samples[: self.longest]
        least = (0 if self.extractor else self.window) or round(SHORTEST_SECONDS * self.rate)
        samples = np.pad(samples, (0, max(0, least - len(samples))))
        masks = [other for other in model.inputs if other.role == "mask" and not model.has_encoder]
        if self.extractor:
            extract = feature_extractor(self.extractor)
            asked = {"return_attention_mask": True} if masks else {}
            found = extract(samples, sampling_rate=self.rate, return_tensors="np", **asked)
            values = found[port.name if port.name in found else extract.model_input_names[0]][0]
            is_real = found["attention_mask"][0] if masks else None
        else:
            values, is_real = (
                samples.reshape([-1 if size != 1 else 1 for size in port.shape[1:]]),
                np.ones(len(samples)),
            )
        arrays = {mask.name: np.asarray(is_real, mask.stored_dtype) for mask in masks}
        return {port.name: np.asarray(values, port.stored_dtype)} | arrays

    def load(self, rows: Rows, row: int, model: Model, augmentation: Augmentation | None = None) -> Arrays:
        return self.arrays(self.samples(rows, row), model)

    def describe(self) -> str:
        length = f", up to {self.longest / self.rate:g} s" if self.longest else ""
        return f"Sound: {'features of' if self.extractor else 'samples of'} one channel at {self.rate} Hz{length}."
