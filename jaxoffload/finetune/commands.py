"""`finetune`, `export` and `plan`, from their settings to their exit status."""

import gc
import json
import math
import os
import shlex
import sys
from pathlib import Path

import jax
import numpy as np

from jaxoffload._types import PyTree
from jaxoffload.checkpoint import manifest
from jaxoffload.checkpoint.params import read_params
from jaxoffload.checkpoint.reader import CheckpointError
from jaxoffload.finetune import (
    card,
    config,
    console,
    dataset,
    disk,
    estimate,
    planning,
    preparing,
    trackers,
    training,
)
from jaxoffload.finetune.choice import Choice, decide
from jaxoffload.finetune.dataset import Dataset
from jaxoffload.finetune.layouts import Job, export_dtype
from jaxoffload.finetune.output import (
    CARD,
    CONTENTS,
    SETTINGS,
    Output,
    Record,
    Saved,
    require_writable,
)
from jaxoffload.finetune.packing import Split
from jaxoffload.finetune.settings import Settings
from jaxoffload.llm import embeddings, exporting, loading
from jaxoffload.llm.errors import InputError, require_packages
from jaxoffload.llm.model import Model
from jaxoffload.llm.source import Source
from jaxoffload.llm.tokenizer import Tokenizer
from jaxoffload.state import boxes

FEW_UPDATES = 30  # Adam moves a weight by about the learning rate in each.
# The rate that teaches a model of 135M a small file would harm a large one.
SMALL_MODEL, SMALL_MODELS_RATE = 200_000_000, 2e-4
MOST_TOKENS_NAMED = 8
# The settings that make a run what it is, with its model and its data.
RECIPE = "steps epochs seq_len batch_size accumulate learning_rate held_out seed".split()  # noqa: SIM905
RECIPE += ["objective", "beta", "schedule", "warmup", "weight_decay", "adam_betas", "clip_norm"]


def plan(settings: Settings) -> int:
    model = loading.describe(settings.model)
    job = Job(model, settings, settings.rows, preparing.longest_row(model, settings))
    steps = settings.steps
    if settings.data:  # Short or few examples make a smaller job.
        try:
            job, _, split = preparing.prepare(settings)
            steps = split.steps
        except InputError as error:
            print(f"Planning full rows and batches, without --data: {error}", file=sys.stderr)
    report = planning.report(job, steps)
    print(json.dumps(report.as_json(), indent=2) if settings.json else report)
    return 0


def finetune(settings: Settings) -> int:
    if settings.preview:
        for text in preparing.show(settings):
            _say(text)
        return 0
    with console.detached():
        return _finetune(settings)


def _finetune(settings: Settings) -> int:
    """Checks all that it can before it downloads or loads a weight."""
    if not settings.output:
        raise InputError("--output must name a folder for the model")
    require_packages("matplotlib")
    trackers.require_installed(settings.report_to)
    output = Output(settings.output)
    if settings.state_dir:
        require_writable(settings.state_dir, "--state-dir")
    recipe = {f"--{name.replace('_', '-')}": getattr(settings, name) for name in RECIPE}
    output.require_same(recipe)
    origin = output.origin
    source = Source(settings.model, origin.revision)
    recipe["--model"] = output.require_model(source)
    origin = origin._replace(revision=source.revision)
    job, data, split = preparing.prepare(settings, origin)
    recipe["--data"] = data.digest()
    held_out = split.held_out.dataset
    recipe["--eval-data"] = None if held_out is data else held_out.digest()
    output.require_same(recipe)
    _say(preparing.describe(data, split))

    output.repair()
    if output.is_exported:
        _say(f"{output.folder} holds the result of this run already.")
        return 0
    exporting.require_exportable(output.folder)
    with output.held():  # Another run may have come and gone meanwhile.
        output.require_same(recipe)
        output.write_run(recipe=recipe)
        output.write_origin(origin._replace(commits=data.found.commits | held_out.found.commits))
        dataset.store(output.checkpoints, data, held_out)
        output.write_run(settings=config.describe(vars(settings), source.is_local))
        _write(output, SETTINGS, output.run["settings"])
        if output.is_trained and _has_lost_its_end(output, split.steps):
            output.write_run(trained=False)
        if not output.is_trained and (number := _train(job, data, split, output)):
            return 128 + number
        gc.collect()  # The Trainer's memory and disk are for the export now.
        if not exporting.is_intact(output.description):
            _describe_model(output, *loading.load(source.name, source.revision)[::2], data.stops)
        _export(output)
    return 0


def export(folder: Path, step: int | None = None, model: str | None = None) -> int:
    """Needs neither the data nor, while its description is whole, the model it began from."""
    output = Output(folder)
    output.require_whole_checkpoint()
    if not output.saved():
        raise InputError(f"{folder} holds no checkpoint of a finetune")
    output.repair()
    exporting.require_exportable(folder)
    with output.held():
        if not exporting.is_intact(output.description):
            name = model or output.run.get("recipe", {}).get("--model", CONTENTS)
            advice = f"{output.description} is damaged or missing, so name the run's first --model"
            if name.startswith(CONTENTS):
                raise InputError(advice)
            try:
                network, _, tokenizer = loading.load(name, output.origin.revision)
            except InputError as error:
                raise InputError(f"{error}. {advice}") from None
            _describe_model(output, network, tokenizer, _possible_stops(tokenizer))
        _export(output, step)
    return 0


def _has_lost_its_end(output: Output, steps: int) -> bool:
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


def _say(text: str) -> None:
    print(text, flush=True)


def _write(output: Output, name: str, text: str) -> None:
    if not output.write_unless_theirs(name, text):
        _say(f"{output.folder / name} is yours, so it stays as it is.")


def _warn_if_short(job: Job, split: Split) -> None:
    if split.steps >= FEW_UPDATES:
        return
    settings = job.settings
    more = f"--epochs {math.ceil(FEW_UPDATES / split.epochs.steps)}"
    if settings.steps:
        more = f"--steps {FEW_UPDATES}"
    is_small = estimate.parameters(job.model) <= SMALL_MODEL
    if is_small and not job.is_dpo and settings.learning_rate < SMALL_MODELS_RATE:
        more += " and --learning-rate 2e-4"
    _say(
        f"Warning: too few updates ({split.steps}) to teach the model much. To have it learn a "
        f"small file, start again with another --output, {more}."
    )


def _choose(job: Job, data: Dataset, steps: int, output: Output) -> Choice:
    choice = decide(job, data.ids.nbytes + data.taught.nbytes, output.layout)
    _say(choice.describe())
    source, saved = Source(job.settings.model, output.run["revision"]), output.saved()
    updates = steps - (saved[-1].step if saved else 0)
    disk.require(needs := disk.needs(job, choice, source, len(saved), updates))
    rates, folder = None, job.settings.state_dir
    if folder and (size := choice.host.footprint.disk):
        rates = disk.measure(disk.nearest_existing(folder), size)
    for line in disk.describe(job, choice, needs, rates, updates):
        _say(f"  {line}")
    return choice


def _train(job: Job, data: Dataset, split: Split, output: Output) -> int | None:
    """Returns the signal that stopped it early, if one did."""
    settings = job.settings
    output.require_whole_checkpoint()
    _warn_if_short(job, split)
    choice = _choose(job, data, split.steps, output)
    model, params, tokenizer = loading.load(
        settings.model, output.run["revision"], attention=settings.attention
    )
    if model.config != job.model.config:  # Only its weights show that a head is untied.
        choice = _choose(job := job._replace(model=model), data, split.steps, output)
    os.environ.update(choice.environment)
    _describe_model(output, model, tokenizer, data.stops)
    if not output.saved():
        params = _start_blank_rows(params, tokenizer, data, split.held_out.dataset)
    del tokenizer  # Its hundreds of megabytes would count against the budget.

    _say(f"  {model.attention_for(job.length, choice.layout.dtype)} attention")
    try:
        with training.start(job, choice.layout, params, split.steps, choice.budget) as trainer:
            loop = training.Loop(trainer, job, choice.layout, split, output)
            if loop.step:
                _say(f"Resuming after step {loop.step:,}.")
            number = loop.run()
    except training.DivergedError as error:
        raise InputError(f"{error}. {_advice_after_divergence(settings, output)}") from None
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise InputError(
            f"out of memory ({str(error)[:200]}). Is another program using the GPU? Else run "
            f"again with {_smaller_job(choice)}"
        ) from None
    if number:
        _say(f"Saved step {loop.step:,} of {split.steps:,}. The same command resumes from there.")
    else:
        output.write_run(trained=True, exported=False)
        _say(_describe_result(output.records))
    return number


def _start_blank_rows(params: PyTree, tokenizer: Tokenizer, *datasets: Dataset) -> PyTree:
    tokens = np.union1d(*(data.inputs() for data in datasets))
    params, blank = embeddings.fill_blank_rows(params, tokens)
    if blank:
        names = ", ".join(tokenizer.decode([index]) for index in blank[:MOST_TOKENS_NAMED])
        _say(
            f"  The embeddings of {len(blank):,} of the data's tokens are zero, and start from the "
            f"mean of the others: {dataset.printable(names)}"
        )
    return params


def _smaller_job(choice: Choice) -> str:
    """Streaming and offloading may change within a run. The size of a batch may not."""
    if not choice.layout.stream_params and choice.layout.transfer != "callback":
        return "--stream-params"
    if not choice.layout.offload_activations and choice.layout.transfer == "direct":
        return "--offload-activations"
    smaller = "--batch-size" if choice.layout.rows > choice.machine.devices else "--seq-len"
    return f"another --output and a smaller {smaller}"


def _advice_after_divergence(settings: Settings, output: Output) -> str:
    advice = (
        "No model is exported. Start again with another --output and --learning-rate "
        f"{settings.learning_rate / 10:g}"
    )
    if best := min(reversed(output.saved()), key=lambda saved: saved.harm or 0, default=None):
        command = f"python -m jaxoffload export --output {shlex.quote(str(output.folder))}"
        advice += f", or take the model of step {best.step} with: {command} --step {best.step}"
    return advice


def _describe_result(records: list[Record]) -> str:
    first, last = (records[0], records[-1]) if records else ({}, {})
    parts = [f"{key} {last[key]:.4f}" for key in card.RESULTS if last.get(key) is not None]
    if skipped := sum(record["grad_norm"] is None for record in records):
        parts.append(f"{skipped:,} of the updates skipped for a gradient that was not finite")
    before = first.get("initial_val_loss")
    if before is not None and training.is_far_worse(last.get("val_loss"), before):
        return (
            f"Overfitted: {', '.join(parts)}. That is far worse than the val_loss of {before:.4f} "
            "at the start. Train for fewer steps, or on more data, with another --output."
        )
    return f"Finished: {', '.join(parts)}"


def _possible_stops(tokenizer: Tokenizer) -> set[int]:
    """The tokens that any data may have taught the model to end with."""
    stops = set(tokenizer.eos_ids[:1])
    if tokenizer.chat_template:
        turns = [{"role": role, "content": "."} for role in ("user", "assistant")]
        ending = tokenizer.encode(tokenizer.render_chat(turns).rpartition(".")[2]).tolist()
        stops.update([x for x in ending if not tokenizer.decode([x], skip_special_tokens=True)][:1])
    return stops


def _describe_model(output: Output, model: Model, tokenizer: Tokenizer, stops: set[int]) -> None:
    """Stores all that an export needs besides a checkpoint."""
    known = tokenizer.generation.get("eos_token_id", [])
    known = known if isinstance(known, list) else [known] * (known is not None)
    if unknown := sorted(stops - set(known)):  # Else generation would run past them.
        tokenizer.generation = tokenizer.generation | {"eos_token_id": known + unknown}
    exporting.write_description(output.description, model, tokenizer)


def _export(output: Output, step: int | None = None) -> None:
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
            _say(f"{path} was cut short, and is made again.")
    output.write_run(exported=False)
    dtype = export_dtype((saved.layout or output.run.get("layout", {})).get("dtype"))
    exporting.export(output.folder, model, params, tokenizer, dtype=dtype)
    _write(output, CARD, card.describe(output.run, output.read_metrics(saved.step), saved.step))
    is_last = saved.path == max([*output.damaged, *(x.path for x in output.saved())])
    listing = (output.folder / exporting.CHECKSUMS).read_text()
    output.write_run(exported=output.is_trained and is_last, export=listing)
    _say(f"Wrote the model of step {saved.step:,} to {output.folder}.")
    if saved.harm:
        _say("Its loss is far worse than at the start of the run.")
    elif output.is_exported:
        _say(f"It does not need {output.checkpoints}.")
