"""A folder of images or sound, as a table of its files and their labels."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

from .errors import UserError, quoted
from .lines import read_lines
from .media import IMAGE, SUFFIXES, medium_of
from .options import Options
from .sources import files_under, read_table
from .table import Table

MASK_FOLDERS = re.compile(r"masks?|annotations?|labels?|segmentations?(class)?|gt|ground_?truths?|trimaps?", re.I)
MASK_MARK = re.compile(r"[-_.](mask|seg|segmentation|label|gt)$", re.I)
TABLES_BESIDE = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def table_of_files(folder: Path, names: list[str], rows: list[tuple[str, ...]]) -> Table:
    return Table(folder, names, lambda: enumerate(rows, 1), "file")


def with_masks(folder: Path, images: list[Path], masks: list[Path]) -> Table:
    """Pairs them by their names, without the top folder, the suffix and a mark such as "_mask"."""

    def by_name(files: list[Path]) -> dict[tuple[str, ...], Path]:
        found = {(*file.parts[1:-1], MASK_MARK.sub("", file.stem)): file for file in files}
        if twins := set(files) - set(found.values()):
            raise UserError(f"{folder}: another file has the name of {quoted(twins)}, but for its suffix. Rename one.")
        return found

    shown, marked = by_name(images), by_name(masks)
    for lone, lacking in ((shown.keys() - marked.keys(), "mask"), (marked.keys() - shown.keys(), "image")):
        if lone:
            files = sorted((shown | marked)[name] for name in lone)
            raise UserError(
                f"{folder}: there is no {lacking} of the same name for {quoted(files)}. Add or remove them."
            )
    return table_of_files(folder, [IMAGE, "mask"], [(str(file), str(marked[name])) for name, file in shown.items()])


def with_texts(folder: Path, medium: str, files: list[Path], texts: list[Path], options: Options) -> Table:
    by_name = {text.with_name(text.stem.removesuffix(".gt")): text for text in texts}
    beside = [by_name.get(file.with_suffix("")) or by_name.get(file) for file in files]
    if lone := [file for file, text in zip(files, beside, strict=True) if not text]:
        raise UserError(f"{folder}: there is no text file of the same name for {quoted(lone)}. Add or remove them.")
    written = (" ".join("".join(read_lines(folder / str(text), options.encoding)).split()) for text in beside)
    return table_of_files(folder, [medium, "text"], list(zip(map(str, files), written, strict=True)))


def read_media_folder(folder: Path, options: Options) -> Table:
    if table := next((folder / name for name in TABLES_BESIDE if (folder / name).is_file()), None):
        return read_table(table, options)
    suffixes = [suffix for each in SUFFIXES.values() for suffix in each]
    everything = [file.relative_to(folder) for file in files_under(folder, [*suffixes, ".txt"], options)]
    media = Counter(filter(None, map(medium_of, everything)))
    if not media:
        raise UserError(f"{folder}: it has no files that end in {', '.join(suffixes)}")
    medium = media.most_common(1)[0][0]
    files = [file for file in everything if medium_of(file) == medium]
    texts = [file for file in everything if not medium_of(file)]
    has_texts = 2 * len(texts) > len(files) and options.task != "classification"
    if others := sorted(set(everything) - {*files, *(texts if has_texts else ())}):
        options.notice(f"{folder}: these files are of another kind, and are left out: {quoted(others)}.")
    if split := next((f.parts[0] for f in files if f.parts[0].casefold() == "train" and len(f.parts) > 2), None):
        raise UserError(f"{folder}: its folders are splits, not classes. Give --data {folder / split}.")
    if has_texts:
        return with_texts(folder, medium, files, texts, options)

    tops = {file.parts[0] for file in files if file.parts[1:]}
    marked = [top for top in tops if MASK_FOLDERS.fullmatch(top)] if len(tops) == 2 else []
    is_mask = [file.parts[0] in marked if tops else bool(MASK_MARK.search(file.stem)) for file in files]
    images, masks = (
        [file for file, each in zip(files, is_mask, strict=True) if each == kind] for kind in (False, True)
    )
    # "mask" and "no_mask" are classes, whose files have nothing to do with each other.
    are_paired = {file.stem for file in images} & {MASK_MARK.sub("", file.stem) for file in masks}
    if medium == IMAGE and options.task != "classification" and (are_paired or (masks and options.task)):
        return with_masks(folder, images, masks)
    if not tops:
        return table_of_files(folder, [medium], [(str(file),) for file in files])
    if loose := [file for file in files if len(file.parts) == 1]:
        raise UserError(f"{folder}: these files are in no class's folder: {quoted(loose)}. Move them into one.")
    return table_of_files(folder, [medium, "label"], [(str(file), file.parts[0]) for file in files])
