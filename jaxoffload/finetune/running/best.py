"""--keep-best and --patience: the lowest validation loss so far, and the weights that had it."""

import sys
from collections.abc import Sequence

from jaxoffload.checkpoint import directory, extras, manifest
from jaxoffload.checkpoint.reader import CheckpointError
from jaxoffload.finetune.running.output import Output, Record, Saved
from jaxoffload.fit.layouts import Layout
from jaxoffload.trainer import Trainer


def lowest(records: Sequence[Record]) -> Record | None:
    validated = (record for record in records if record.get("val_loss") is not None)
    return min(validated, key=lambda record: record["val_loss"], default=None)


def waited(output: Output) -> int:
    """The validations since the lowest, or since the run was last continued."""
    marks = [lowest(output.records), *output.run.get("continued", [])]
    since = max((mark["step"] for mark in marks if mark), default=0)
    return sum("val_loss" in record for record in output.records if record["step"] > since)


def kept(output: Output) -> tuple[Saved, float] | None:
    """With their validation loss."""
    for path in reversed(directory.numbered(output.best)):
        try:
            extra = extras.read(manifest.read(path))
        except manifest.NewerFormatError:
            raise
        except CheckpointError as error:
            print(f"Warning: {error}. Those best weights are passed over.", file=sys.stderr)
            continue
        return Saved(path, extra["step"], 0, Layout(**extra["layout"])), extra["val_loss"]
    return None


def consider(trainer: Trainer, output: Output, layout: Layout) -> None:
    """Keeps the weights of the last record, if it has a lower loss than those that are kept."""
    record, folder = output.records[-1], output.best
    if record.get("val_loss") is None:
        return
    if (before := kept(output)) and before[1] <= record["val_loss"]:
        return
    older = directory.numbered(folder)
    extra = {"step": record["step"], "val_loss": record["val_loss"], "layout": layout._asdict()}
    trainer.save_params(folder, extra=extra)
    for path in older:
        directory.remove(path)
