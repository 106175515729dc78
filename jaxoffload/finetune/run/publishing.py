"""The model that a run leaves in its folder, made from a checkpoint and the run's description."""

from jaxoffload._errors import InputError
from jaxoffload.checkpoint.params import read_params
from jaxoffload.checkpoint.reader import CheckpointError
from jaxoffload.finetune import preparing
from jaxoffload.finetune.console import say
from jaxoffload.finetune.run import model_card
from jaxoffload.finetune.run.output import CARD, CONTENTS, Output, Saved
from jaxoffload.finetune.sizing.job import export_dtype
from jaxoffload.llm.hub import exporting, loading
from jaxoffload.llm.hub.tokenizer import Tokenizer


def export(output: Output, step: int | None = None) -> None:
    """From a checkpoint, once the Trainer's memory is free."""
    output.require_whole_checkpoint()
    if not (saved := output.saved()):
        raise InputError(f"{output.folder} lacks part of its model and the checkpoint to remake it")
    if step is not None:
        if step not in (steps := [x.step for x in saved]):
            raise InputError(f"{output.folder} has no checkpoint of step {step}, only of {steps}")
        return _export_checkpoint(output, saved[steps.index(step)])
    for checkpoint in reversed(saved):
        try:
            return _export_checkpoint(output, checkpoint)
        except CheckpointError as error:
            output.note_damage(checkpoint.path, error)
    output.require_whole_checkpoint()


def _export_checkpoint(output: Output, saved: Saved) -> None:
    model, tokenizer = exporting.read_description(output.description)
    params = read_params(saved.path, model.shapes())
    for path in exporting.listed(output.folder):
        if path.is_file() and output.is_cut(path):
            say(f"{path} was cut short, and is made again.")
    output.write_run(exported=False)
    dtype = export_dtype(saved.layout.dtype if saved.layout else None)
    exporting.write(output.folder, model, params, tokenizer, dtype)
    card = model_card.describe(output.run, output.read_metrics(saved.step), saved.step)
    output.write_unless_theirs(CARD, card)
    is_last = saved.path == max([*output.damaged, *(x.path for x in output.saved())])
    listing = (output.folder / exporting.CHECKSUMS).read_text()
    output.write_run(exported=output.is_trained and is_last, export=listing)
    say(f"Wrote the model of step {saved.step:,} to {output.folder}.")
    if saved.harm:
        say("Its loss is far worse than at the start of the run.")
    elif output.is_exported:
        say(f"It does not need {output.checkpoints}.")


def describe_again(output: Output, model: str | None) -> None:
    """From the model that the run began with, by this name or by the one that the run knows."""
    name = model or output.run.get("recipe", {}).get("--model", CONTENTS)
    advice = f"{output.description} is damaged or missing, so name the run's first --model"
    if name.startswith(CONTENTS):
        raise InputError(advice)
    try:
        network, _, tokenizer = loading.load(name, output.run.get("revision"))
    except InputError as error:
        raise InputError(f"{error}. {advice}") from None
    files = preparing.tokenizer_files(network, tokenizer, _possible_stops(tokenizer))
    exporting.write_description(output.description, network, files)


def _possible_stops(tokenizer: Tokenizer) -> set[int]:
    """The tokens that any data may have taught the model to end with."""
    stops = set(tokenizer.eos_ids[:1])
    if tokenizer.chat_template:
        turns = [{"role": role, "content": "."} for role in ("user", "assistant")]
        ending = tokenizer.encode(tokenizer.render_chat(turns).rpartition(".")[2]).tolist()
        stops.update([x for x in ending if not tokenizer.decode([x], skip_special_tokens=True)][:1])
    return stops
