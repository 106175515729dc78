"""The model that a run leaves in its folder, made from a checkpoint and the run's description."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from jaxoffload._errors import InputError
from jaxoffload.checkpoint.params import read_params
from jaxoffload.checkpoint.reader import CheckpointError
from jaxoffload.finetune import preparing, vocabulary
from jaxoffload.finetune.console import say
from jaxoffload.finetune.preparing import Prepared
from jaxoffload.finetune.running import best, identity, model_card
from jaxoffload.finetune.running.output import CARD, CONTENTS, Output, Saved
from jaxoffload.finetune.settings import Settings
from jaxoffload.finetune.sizing.job import export_dtype
from jaxoffload.finetune.start import Start
from jaxoffload.llm import lora
from jaxoffload.llm.config import text_document
from jaxoffload.llm.hub import adapters, exporting, loading
from jaxoffload.llm.hub.source import Source
from jaxoffload.llm.hub.tokenizer import Tokenizer
from jaxoffload.llm.model import Model
from jaxoffload.llm.network import backward


def export(output: Output, step: int | None = None, to: Path | None = None) -> None:
    """From a checkpoint, once the Trainer's memory is free. By default the best or the newest."""
    with_checkpoint(output, step, lambda saved, is_final: _export(output, saved, is_final, to))


def with_checkpoint(output: Output, step: int | None, use: Callable[[Saved, bool], None]) -> None:
    """Calls `use` with one that is whole, and with whether that is the result of the run so far."""
    output.require_whole_checkpoint()
    kept = [x[0] for x in [best.kept(output)] if x]
    if not (saved := output.saved()) and not kept:
        raise InputError(f"{output.folder} lacks part of its model and the checkpoint to remake it")
    preferred = [*(kept if output.run.get("keep_best") else []), *reversed(saved)]
    is_newest = lambda x: x.path == max([*output.damaged, *(y.path for y in saved)])
    is_final = lambda x: x == preferred[0] and (x in kept or is_newest(x))
    if step is not None:
        if not (found := [x for x in (*preferred, *kept) if x.step == step]):
            steps = sorted({x.step for x in (*kept, *saved)})
            raise InputError(f"{output.folder} has no checkpoint of step {step}, only of {steps}")
        return use(found[0], is_final(found[0]))
    for checkpoint in preferred:
        try:
            return use(checkpoint, is_final(checkpoint))
        except CheckpointError as error:
            if checkpoint in kept:  # No other would be what was asked for.
                raise InputError(
                    f"{error}. `export --step` gives the model of another checkpoint"
                ) from None
            output.note_damage(checkpoint.path, error)
    output.require_whole_checkpoint()


def write(output: Output, saved: Saved, folder: Path) -> None:
    """The model or the adapter, with nothing of the run's."""
    model, tokenizer = exporting.read_description(output.description)
    shapes = model.shapes()
    if not model.config.tuning.rank:
        dtype = export_dtype(saved.layout.dtype if saved.layout else None)
        return exporting.write(folder, model, read_params(saved.path, shapes), tokenizer, dtype)
    params = read_params(saved.path, backward.select(model.trains(shapes), shapes))
    exporting.write_adapter(
        folder, model, params, tokenizer, exporting.read_base(output.description)
    )


def _export(output: Output, saved: Saved, is_final: bool, to: Path | None) -> None:
    card = model_card.describe(output.run, output.read_metrics(saved.step), saved.step)
    if to:
        write(output, saved, to)
    else:
        for path in exporting.listed(output.folder):
            if path.is_file() and output.is_cut(path):
                say(f"{path} was cut short, and is made again.")
        output.write_run(exported=False)
        write(output, saved, output.folder)
        output.write_unless_theirs(CARD, card)
        listing = (output.folder / exporting.CHECKSUMS).read_text()
        output.write_run(exported=output.is_trained and is_final, export=listing)
    kind = "adapter" if output.run.get("recipe", {}).get("--lora-rank") else "model"
    say(f"Wrote the {kind} of step {saved.step:,} to {to or output.folder}.")
    if saved.harm:
        say("Its loss is far worse than at the start of the run.")
    elif output.is_exported and not to:
        say(f"It does not need {output.checkpoints}. Only --continue does.")


def merge_checkpoint(
    output: Output, step: int | None, to: Path, dtype: str | None, base: str | None
) -> None:
    def use(saved: Saved, _: bool) -> None:
        if saved.harm and step is None:
            steps = [x.step for x in output.saved()]
            raise InputError(
                f"the adapter of step {saved.step:,} is far worse than at the start of the run. "
                f"Name the one to merge with --step, of {steps}"
            )
        say(f"Merging the adapter of step {saved.step:,}.")
        with tempfile.TemporaryDirectory(dir=output.checkpoints) as folder:
            write(output, saved, Path(folder))
            merge(Path(folder), output.folder, to, dtype, base)

    with_checkpoint(output, step, use)


def merge(adapter: Path, origin: Path, to: Path, dtype: str | None, base: str | None) -> None:
    """`adapter` holds one that was trained in `origin`. `base` is where its model is now."""
    source = Source(base) if base else None
    if not source and adapter != origin:
        source = adapters.find_base(adapters.Adapter(Source(adapter)).base, origin)
    start = Start(Settings(str(adapter)), base=source)
    if not start.adapter:
        raise InputError(f"--merge needs an adapter, and {origin} holds none")
    if to.exists() and start.base.is_local and to.samefile(start.base.folder):
        raise InputError(f"--to {to} is the adapter's base, which it would replace")
    identity.require_its_base(origin, start)
    tokenizer, (model, params, _) = start.tokenizer(), start.load()
    merged = lora.Merged(model, params, own := np.dtype(dtype or model.stored_dtype))
    whole = with_stops(model.base, tokenizer.eos_ids)
    exporting.export(to, whole, merged.params, tokenizer, dtype=dtype)
    say(f"Wrote the merged model to {to}.")
    advice = "" if own == np.float32 else " --dtype float32 keeps it, at twice the size."
    say(f"Rounding to {own} is off by {merged.rounding:.1%} of what the adapter adds.{advice}")


def describe(output: Output, start: Start, model: Model, prepared: Prepared) -> None:
    """Writes all that an export needs besides a checkpoint."""
    base = start.reference if model.config.tuning.rank else None
    model = with_stops(model, prepared.stops)
    exporting.write_description(output.description, model, prepared.tokenizer, base)


def with_stops(model: Model, stops: Sequence[int]) -> Model:
    """Some programs read them from config.json."""
    stated = text_document(model.document, "the model").get("eos_token_id")
    if set(stops) <= set(stated if isinstance(stated, list) else [stated]):
        return model
    return loading.with_settings(model, eos_token_id=list(stops) if stops[1:] else stops[0])


def describe_again(output: Output, model: str | None) -> None:
    """From the model that the run began with, by this name or by the one that the run knows."""
    name = model or output.run.get("recipe", {}).get("--model", CONTENTS)
    if output.run.get("is_reshaped"):
        raise InputError(
            f"{output.description} is damaged or missing. The run's own command makes it again"
        )
    advice = f"{output.description} is damaged or missing, so name the run's first --model"
    if name.startswith(CONTENTS):
        raise InputError(advice)
    try:
        network, _, tokenizer = loading.load(name, output.run.get("revision"))
    except InputError as error:
        raise InputError(f"{error}. {advice}") from None
    files = preparing.tokenizer_files(network, tokenizer, _possible_stops(tokenizer))
    exporting.write_description(output.description, with_stops(network, tokenizer.eos_ids), files)


def _possible_stops(tokenizer: Tokenizer) -> set[int]:
    """The tokens that any data may have taught the model to end with."""
    stops = set(tokenizer.eos_ids[:1])
    if tokenizer.chat_template and (stop := vocabulary.end_of_turn(tokenizer)) is not None:
        stops.add(stop)
    return stops
