"""Which images of a collection are computed afresh without asking: those that are new, or were mended."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from volproc.engine.workfolder import ledgers
from volproc.engine.workfolder.folder import WorkFolder
from volproc.graph.image_by_image import ImageByImage
from volproc.graph.operation import Operation
from volproc.graph.recipe.comparison import differences
from volproc.ledger import Database
from volproc.storage.manifest import Manifest, Recipe


def unlike_notes(operation: Operation, notes: Iterable[str], given: set[str]) -> Iterator[str]:
    """Yield those of an operation's notes that no other image has had. `given` remembers them."""
    for note in notes:
        kind = note if operation.image is None else note.replace(f"/{operation.image}", "/")
        if kind not in given:
            given.add(kind)
            yield note


def has_failed_blocks(folder: WorkFolder, stored: Manifest, db: Database) -> bool:
    """Return whether an image is unfinished, and has either a failed block or no finished one."""
    if stored.complete:
        return False
    counts = _counts(folder, stored, db, stored.tokens).values()
    return any(failed for _, failed in counts) or not any(done for done, _ in counts)


def changes(old: Recipe, new: Recipe) -> list[str]:
    """Return the differences between two recipes that have a stage for each image."""
    old_stages = old.keys() - {"output"}
    if not all(map(_image_of, old_stages)):
        return ["it was made from a single image, and not from many"]
    lines = [f"the image {_image_of(name)} is new" for name in new if name not in old]
    lines += [f"the image {_image_of(name)} is gone or unreadable" for name in old if name not in new]
    return lines + [line for name in new if name in old for line in differences(old[name], new[name], name)]


def with_new_images(
    operation: ImageByImage,
    folder: WorkFolder,
    db: Database,
    stored: Manifest,
    new: Manifest,
    edited: Collection[str],
) -> Manifest:
    """Return `stored` as if it had been begun with the images that were added or mended since.

    Their stages get no token, so they start afresh. `edited` names the stages whose input files have changed.
    """
    old_recipe = stored.recipe or {}
    new_recipe = new.recipe or {}
    added = [name for name in new_recipe if name not in old_recipe]
    common = [name for name in new_recipe if name in stored.tokens]
    changed = [name for name in common if name in edited or differences(old_recipe[name], new_recipe[name])]
    counts = {} if stored.complete else _counts(folder, stored, db, changed)
    mended = [name for name, (done, failed) in counts.items() if failed or not done]
    unreadable = [name for name in stored.tokens if _image_of(name) in operation.failures]

    afresh = {*added, *mended, *unreadable}
    if not afresh:
        return stored
    recipe = {name: values for name, values in old_recipe.items() if name not in afresh}
    recipe |= {name: values for name, values in new_recipe.items() if name in afresh}
    tokens = {name: token for name, token in stored.tokens.items() if name not in afresh}
    input_files = {name: states for name, states in stored.input_files.items() if name not in afresh}
    is_complete = stored.complete and not added
    return replace(stored, recipe=recipe, tokens=tokens, input_files=input_files, complete=is_complete)


def _image_of(stage_name: str) -> str:
    return stage_name.partition(" ")[2]


def _counts(
    folder: WorkFolder, stored: Manifest, db: Database, stage_names: Iterable[str]
) -> dict[str, tuple[int, int]]:
    """Return by name how many blocks of each stage are finished, and how many have failed."""
    keys = {name: stored.stage_key(name) for name in stage_names}
    if not keys:
        return {}
    with ledgers.stored_ledger(folder, stored.ledger_id, db) as ledger:
        counts = {} if ledger is None else ledger.counts(list(keys.values()))
    return {name: counts.get(key, (0, 0)) for name, key in keys.items()}
