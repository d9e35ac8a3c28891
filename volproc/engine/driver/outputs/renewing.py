"""What a run brings up to date even if it has nothing to compute.

A finished result is still of use where it cannot be written, as in an archive. So none of this is an error.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

from volproc.engine.planning.resume import Decision
from volproc.engine.workfolder import image_list, saved_plan
from volproc.engine.workfolder.saved_plan import PickledPlan
from volproc.errors import InputError

log = logging.getLogger("volproc")


def renew_manifests(decisions: Sequence[Decision]) -> None:
    """Store with finished outputs where their inputs are now, and which times their files have.

    This spares the next run reading a copied input again.
    """
    for decision in decisions:
        if not decision.up_to_date or decision.manifest == decision.stored:
            continue
        operation = decision.operation
        try:
            with decision.folder.locked(operation.path):
                if operation.read_manifest(decision.workdir) == decision.stored:
                    operation.write_manifest(decision.manifest, decision.workdir)
        except (OSError, InputError) as error:
            log.info("the manifest of %s cannot be renewed: %s", operation.path, error)


def renew_image_lists(decisions: Sequence[Decision]) -> None:
    """Store in the work folder of each collection which images it has, and which could not be read."""
    for folder, collection in {each.folder: each.operation.collection for each in decisions}.items():
        if collection is None or image_list.is_current(folder, collection):
            continue
        try:
            with folder.locked(collection.path):
                image_list.write(folder, collection)
        except (OSError, InputError) as error:
            log.info("the list of the images of %s cannot be stored: %s", collection.path, error)


def without_current_plan(decisions: Sequence[Decision]) -> list[Decision]:
    """Return one decision for each work folder whose outputs are finished, but whose plan does not load."""
    with_work = {each.folder for each in decisions if not each.manifest.complete}
    finished = {each.folder: each for each in decisions if each.folder not in with_work}
    return [
        each for each in finished.values() if not saved_plan.is_loadable(each.folder, each.operation.path)
    ]


def renew_plans(decisions: Sequence[Decision], plan: PickledPlan) -> None:
    """Replace the plans of finished outputs, so that `audit` and `report` work."""
    for decision in decisions:
        folder = decision.folder
        try:
            with folder.locked(decision.operation.path):
                plan.store_without_arrays(folder)
        except (OSError, InputError) as error:
            log.warning(
                "the plan in %s cannot be renewed, which `volproc audit` needs: %s", folder.path, error
            )
