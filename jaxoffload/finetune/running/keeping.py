"""A run's checkpoints: saving one, dropping those that better ones replace, and going back."""

from jaxoffload.checkpoint import directory, manifest
from jaxoffload.checkpoint.reader import CheckpointError
from jaxoffload.finetune.running.output import UNGRADED, Output, Record
from jaxoffload.fit.layouts import Layout
from jaxoffload.state import boxes
from jaxoffload.trainer import Trainer


def save(trainer: Trainer, output: Output, step: int, layout: Layout, extra: Record) -> None:
    """Drops no whole checkpoint: the new one may turn out to be worse."""
    older = output.saved()
    if step == (older[-1].step if older else 0):
        return
    own = {"step": step, "harm": UNGRADED, "layout": layout._asdict(), "log": output.log_as_bytes()}
    trainer.save(output.checkpoints, keep=len(older) + 1, extra=own | extra)
    for path in output.damaged:
        directory.remove(path)


def grade(output: Output, harm: int, keep: int) -> None:
    """Notes the newest one's harm, and drops any that has `keep` newer ones which are no worse."""
    if not (saved := output.saved()):
        return
    saved[-1] = saved[-1]._replace(harm=harm)
    output.write_run(harms={str(x.step): x.harm for x in saved if x.harm is not None})
    harms = [checkpoint.harm or 0 for checkpoint in saved]
    for index, checkpoint in enumerate(saved):
        if sum(later <= harms[index] for later in harms[index + 1 :]) >= keep:
            directory.remove(checkpoint.path)


def restore(trainer: Trainer, output: Output) -> Record:
    """From the newest checkpoint that is whole. Returns its `extra`, or nothing for a new run."""
    for saved in reversed(output.saved()):
        try:
            return trainer.restore(saved.path)
        except CheckpointError as error:
            output.note_damage(saved.path, error)
    output.require_whole_checkpoint()
    return {}


def has_lost_its_end(output: Output, steps: int) -> bool:
    """Whether the last checkpoint of a finished run is damaged, so that it must be made again."""
    for saved in output.saved()[-1:]:
        try:
            checkpoint = manifest.read(saved.path, uncached=True)
            weights = {x: y for x, y in checkpoint.types.items() if x.startswith("params")}
            checkpoint.verify({name: [boxes.whole(x.shape)] for name, x in weights.items()})
            return saved.step < steps
        except CheckpointError as error:
            output.note_damage(saved.path, error)
    return bool(output.damaged)
