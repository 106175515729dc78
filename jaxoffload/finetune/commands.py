"""`finetune`, `export`, `evaluate` and `plan`, from their settings to their exit status."""

import gc
import json
import os
import sys
from pathlib import Path

import numpy as np

from jaxoffload._errors import InputError
from jaxoffload.checkpoint.reader import CheckpointError
from jaxoffload.finetune import console, preparing, yaml_file
from jaxoffload.finetune.console import say
from jaxoffload.finetune.data import dataset
from jaxoffload.finetune.preparing import Prepared
from jaxoffload.finetune.running import (
    best,
    continuing,
    display,
    hints,
    keeping,
    publishing,
    sampling,
    trackers,
    training,
)
from jaxoffload.finetune.running.identity import Identity, require_its_base
from jaxoffload.finetune.running.output import (
    CHECKPOINTS,
    RUN,
    SETTINGS,
    Output,
    require_writable,
)
from jaxoffload.finetune.settings import Settings
from jaxoffload.finetune.sizing import drives, estimate, forecast, here
from jaxoffload.finetune.sizing.job import Job
from jaxoffload.finetune.sizing.pace import Pace
from jaxoffload.finetune.start import Start
from jaxoffload.fit import gpus, machine
from jaxoffload.fit.search import Choice
from jaxoffload.llm.config import Tuning
from jaxoffload.llm.guards import require_packages
from jaxoffload.llm.hub import exporting
from jaxoffload.llm.hub.source import ADAPTER, CONFIG, Source

EXPECTED = (InputError, CheckpointError, ImportError, MemoryError, OSError)  # They say what to do.
MERGED = "merged"  # A folder in --output.
CHECKPOINT_PATTERN = f"{CHECKPOINTS}/checkpoint-*"
# What `evaluate` takes of the settings.
EVALUATED = ["model", "data", "encoding", "chat_template", "subset", "split", "columns", "seq_len"]
EVALUATED += ["batch_size", "special_tokens", "template", "dtype", "stream_params", "transfer"]
EVALUATED += ["attention", "host_memory", "state_dir"]


def plan(settings: Settings) -> int:
    start = Start(settings)
    if settings.special_tokens or settings.template:
        start.tokenizer()  # New tokens change what trains.
    model, settings, steps = start.describe(), start.settings, settings.steps
    job = Job(model, settings, settings.rows, preparing.longest_row(model, settings))
    if settings.data:  # Short or few examples make a smaller job.
        try:
            prepared = preparing.prepare(start)
            job, steps = prepared.job, prepared.split.steps
        except InputError as error:
            print(f"Planning full rows and batches, without --data: {error}", file=sys.stderr)
    result = forecast.forecast(job, steps)
    print(json.dumps(result.as_json(), indent=2) if settings.json else result)
    return 0


def evaluate(settings: Settings) -> int:
    """The mean cross-entropy of all the data, as a validation would measure it."""
    if settings.objective != "sft":
        raise InputError(
            "evaluate gives the cross-entropy. DPO's loss needs the model it began from"
        )
    start = Start(Settings(**{name: getattr(settings, name) for name in EVALUATED}, held_out=0))
    if start.adapter:
        require_its_base(start.source.folder, start)
    prepared = preparing.prepare(start)
    data, rows = prepared.data, prepared.split.training
    for note in (*data.notes, *data.found.notes):
        print(note, file=sys.stderr)

    model, params, _ = start.load()
    job = prepared.job._replace(model=model, is_evaluation=True)
    job = job._replace(model=model.with_implementations(here.try_kernels(job, None, {})))
    choice = here.decide(job, data.ids.nbytes + data.taught.nbytes, None)
    os.environ.update(choice.environment)
    with hints.explaining_memory(choice), training.start(job, choice, params, 1) as trainer:
        batches = rows.batches(np.arange(len(rows)), choice.layout.rows)
        found = training.evaluate(trainer, job.objective, batches)
    if not np.isfinite(found["loss"]):
        raise InputError(f"the loss of {settings.model} is not finite")
    found |= {"examples": data.examples, "taught_tokens": int(data.taught.sum())}
    text = "Loss {loss:.4f}, over {taught_tokens:,} tokens of {examples:,} examples."
    print(json.dumps(found) if settings.json else text.format(**found))
    return 0


def finetune(settings: Settings) -> int:
    if settings.preview:
        for text in preparing.show(Start(settings)):
            say(text)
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
    if settings.sample:
        sampling.require_own_file(output)

    identity = Identity(settings, output)
    start, settings = identity.start, identity.start.settings
    prepared = preparing.prepare(start, identity.origin)
    data, held_out = prepared.data, prepared.split.held_out.dataset
    identity.add_data(data, held_out)
    say(preparing.describe(prepared))

    output.repair()
    reopened = continuing.reopen(output, settings, identity.changes, prepared.split.steps)
    if output.is_exported and not reopened:
        say(f"{output.folder} holds the result of this run already.")
        return 0
    exporting.require_exportable(output.folder)
    with output.held():
        identity.claim(**reopened)
        dataset.store(output.checkpoints, data, held_out)
        text = yaml_file.describe(vars(settings), start.source.is_local)
        output.write_run(settings=text + continuing.history(output.run))
        output.write_unless_theirs(SETTINGS, output.run["settings"])
        last = output.run.get("last_step", prepared.split.steps)
        if output.is_trained and keeping.has_lost_its_end(output, last):
            output.write_run(trained=False)
        if not output.is_trained and (signal := _train(prepared, start, output)):
            return 128 + signal
        gc.collect()  # The Trainer's memory and disk are for the export now.
        if not exporting.is_intact(output.description):
            publishing.describe(output, start, start.load(prepared.inputs).model, prepared)
        publishing.export(output)
    return 0


def export(
    output: Path,
    step: int | None = None,
    model: str | None = None,
    to: Path | None = None,
    merge: bool = False,
    dtype: str | None = None,
) -> int:
    """Needs neither the data nor, but for a merge or a lost description, the first model."""
    if dtype and not merge:
        raise InputError("--dtype needs --merge")
    to = to or (output / MERGED if merge else None)
    if to and to.resolve() == output.resolve():
        if merge:
            raise InputError(
                "a merged model cannot share its adapter's folder; choose another --to"
            )
        to = None
    if to and (to / RUN).exists():
        raise InputError(f"--to {to} holds another run, whose model it would replace")
    if to and merge and (output / ADAPTER).exists() and not any(output.glob(CHECKPOINT_PATTERN)):
        if step is not None:
            raise InputError(f"{output} has no checkpoint of step {step}, only its adapter")
        publishing.merge(output, output, to, dtype, model)
        return 0

    run = Output(output)
    run.require_whole_checkpoint()
    if not run.saved() and not best.kept(run):
        raise InputError(f"{output} holds no checkpoint of a finetune")
    is_adapter = run.run.get("recipe", {}).get("--lora-rank")
    if merge and not is_adapter:
        raise InputError(f"--merge needs an adapter, and the run in {output} has none")
    if to and is_adapter and not merge and (to / CONFIG).exists():
        raise InputError(f"--to {to} holds a whole model, which the adapter would replace")
    run.repair()
    exporting.require_exportable(to or output)
    with run.held():
        if not exporting.is_intact(run.description):
            publishing.describe_again(run, model)
        if to and merge:
            publishing.merge_checkpoint(run, step, to, dtype, model)
        else:
            publishing.export(run, step, to)
    return 0


def _train(prepared: Prepared, start: Start, output: Output) -> int | None:
    """Returns the signal that stopped it early, if one did."""
    job, split = prepared.job, prepared.split
    output.require_whole_checkpoint()
    stored = output.run.get("kernels", {}) if output.saved() else {}
    kernels = here.try_kernels(job, output.layout, stored)
    output.write_run(kernels=kernels._asdict())
    job = job._replace(model=job.model.with_implementations(kernels))
    choice, pace = _choose(job, prepared, start.base, output)
    weights = start.load(prepared.inputs)
    loaded = job._replace(model=weights.model.with_implementations(kernels))
    # Only its weights show that a head is untied, or that a token is blank.
    is_other = loaded.model.config != job.model.config
    if is_other or (loaded.roles != job.roles and job.model.config.tuning != Tuning()):
        job = loaded
        choice, pace = _choose(job, prepared, start.base, output)
    os.environ.update(choice.environment)
    publishing.describe(output, start, weights.model, prepared)
    if not output.saved():
        hints.note_new_rows(weights, prepared.inputs)
    say(f"  {here.describe_kernels(kernels)}")
    hints.warn_if_short(prepared)

    gpu, params = gpus.identify(choice.machine.name), weights.params
    try:
        with (
            hints.explaining_memory(choice),
            training.start(job, choice, params, split.steps) as trainer,
        ):
            loop = training.Loop(trainer, job, choice.layout, prepared, output, params)
            if loop.step:
                say(f"Resuming after step {loop.step:,}.")
            signal = loop.run(display.Expected(pace, gpu.peak_tflops) if gpu else None)
    except training.DivergedError as error:
        raise InputError(f"{error}. {hints.after_divergence(job.settings, output)}") from None
    if signal:
        say(f"Saved step {loop.step:,} of {split.steps:,}. The same command resumes from there.")
        return signal
    output.write_run(trained=True, exported=False, last_step=loop.step)
    if loop.step < split.steps:
        say(f"Stopped at step {loop.step:,}, as --patience validations have brought no gain.")
    kept = best.kept(output) if job.settings.keep_best else None
    say(display.describe_result(output.records, kept))
    return None


def _choose(job: Job, prepared: Prepared, source: Source, output: Output) -> tuple[Choice, Pace]:
    data, saved = prepared.data, output.saved()
    choice = here.decide(job, data.ids.nbytes + data.taught.nbytes, output.layout)
    updates = prepared.split.steps - (saved[-1].step if saved else 0)
    needs = drives.needs(job, choice, source, len(saved), updates, bool(best.kept(output)))
    drives.require(needs)
    say(here.describe(choice, output.layout))
    if (trained := job.roles.trained) < (total := estimate.parameters(job.model)):
        say(f"  {trained:,} of {total:,} parameters train.")
    rates, folder = None, job.settings.state_dir
    if folder and (size := choice.host.footprint.disk):
        rates = drives.measure(drives.nearest_existing(folder), size)
    for line in drives.describe(job, choice, needs, rates, updates):
        say(f"  {line}")
    if rates and choice.machine.gpu_memory:
        for line in machine.before_jax_starts(here.describe_larger_batch, job, choice, rates):
            say(f"  {line}")
    pace = job.pace(choice.layout, choice.machine, drives.busy(choice, rates))
    if gpus.identify(choice.machine.name):
        say(f"  {here.describe_pace(job, pace, updates)}")
    return choice, pace
