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

from jaxoffload._compat import xla_gpu
from jaxoffload._errors import InputError
from jaxoffload._types import PyTree
from jaxoffload.finetune import console, preparing, yaml_file
from jaxoffload.finetune.console import say
from jaxoffload.finetune.data import dataset
from jaxoffload.finetune.preparing import Prepared
from jaxoffload.finetune.run import display, keeping, publishing, trackers, training
from jaxoffload.finetune.run.identity import Identity
from jaxoffload.finetune.run.output import SETTINGS, Output, require_writable
from jaxoffload.finetune.settings import Settings
from jaxoffload.finetune.sizing import drives, estimate, forecast, here
from jaxoffload.finetune.sizing.job import Job
from jaxoffload.finetune.sizing.pace import Pace
from jaxoffload.fit import gpus, machine
from jaxoffload.fit.search import Choice
from jaxoffload.llm import embeddings
from jaxoffload.llm.guards import require_packages
from jaxoffload.llm.hub import exporting, loading
from jaxoffload.llm.hub.source import Source

FEW_UPDATES = 30  # Adam moves a weight by about the learning rate in each.
SMALL_MODEL = 200_000_000  # The rate that teaches such a model a small file would harm a large one.
MOST_TOKENS_NAMED = 8


def plan(settings: Settings) -> int:
    model = loading.describe(settings.model)
    job = Job(model, settings, settings.rows, preparing.longest_row(model, settings))
    steps = settings.steps
    if settings.data:  # Short or few examples make a smaller job.
        try:
            prepared = preparing.prepare(settings)
            job, steps = prepared.job, prepared.split.steps
        except InputError as error:
            print(f"Planning full rows and batches, without --data: {error}", file=sys.stderr)
    result = forecast.forecast(job, steps)
    print(json.dumps(result.as_json(), indent=2) if settings.json else result)
    return 0


def finetune(settings: Settings) -> int:
    if settings.preview:
        for text in preparing.show(settings):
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

    identity = Identity(settings, output)
    prepared = preparing.prepare(settings, identity.origin)
    data, held_out = prepared.data, prepared.split.held_out.dataset
    identity.add_data(data, held_out)
    say(preparing.describe(prepared))

    output.repair()
    if output.is_exported:
        say(f"{output.folder} holds the result of this run already.")
        return 0
    exporting.require_exportable(output.folder)
    with output.held():
        identity.claim()
        dataset.store(output.checkpoints, data, held_out)
        output.write_run(settings=yaml_file.describe(vars(settings), identity.source.is_local))
        output.write_unless_theirs(SETTINGS, output.run["settings"])
        if output.is_trained and keeping.has_lost_its_end(output, prepared.split.steps):
            output.write_run(trained=False)
        if not output.is_trained and (signal := _train(prepared, identity.source, output)):
            return 128 + signal
        gc.collect()  # The Trainer's memory and disk are for the export now.
        if not exporting.is_intact(output.description):
            model, _ = loading.load_weights(identity.source)
            exporting.write_description(output.description, model, prepared.tokenizer)
        publishing.export(output)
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
            publishing.describe_again(output, model)
        publishing.export(output, step)
    return 0


def _train(prepared: Prepared, source: Source, output: Output) -> int | None:
    """Returns the signal that stopped it early, if one did."""
    job, split = prepared.job, prepared.split
    output.require_whole_checkpoint()
    stored = output.run.get("kernels", {}) if output.saved() else {}
    kernels = here.try_kernels(job, output.layout, stored)
    output.write_run(kernels=kernels._asdict())
    job = job._replace(model=job.model.with_implementations(kernels))
    choice, pace = _choose(job, prepared, source, output)
    model, params = loading.load_weights(source)
    if model.config != job.model.config:  # Only its weights show that a head is untied.
        job = job._replace(model=model.with_implementations(kernels))
        choice, pace = _choose(job, prepared, source, output)
    os.environ.update(choice.environment)
    exporting.write_description(output.description, model, prepared.tokenizer)
    if not output.saved():
        params = _start_blank_rows(params, prepared.inputs)
    say(f"  {here.describe_kernels(kernels)}")
    _warn_if_short(prepared)

    gpu = gpus.identify(choice.machine.name)
    try:
        with training.start(job, choice, params, split.steps) as trainer:
            loop = training.Loop(trainer, job, choice.layout, split, output)
            if loop.step:
                say(f"Resuming after step {loop.step:,}.")
            signal = loop.run(display.Expected(pace, gpu.peak_tflops) if gpu else None)
    except training.DivergedError as error:
        raise InputError(f"{error}. {_advice_after_divergence(job.settings, output)}") from None
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not xla_gpu.is_out_of_memory(error):
            raise
        raise InputError(_explain_lack_of_memory(error, choice)) from None
    if signal:
        say(f"Saved step {loop.step:,} of {split.steps:,}. The same command resumes from there.")
    else:
        output.write_run(trained=True, exported=False)
        say(display.describe_result(output.records))
    return signal


def _choose(job: Job, prepared: Prepared, source: Source, output: Output) -> tuple[Choice, Pace]:
    data, saved = prepared.data, output.saved()
    choice = here.decide(job, data.ids.nbytes + data.taught.nbytes, output.layout)
    updates = prepared.split.steps - (saved[-1].step if saved else 0)
    needs = drives.needs(job, choice, source, len(saved), updates)
    drives.require(needs)
    say(here.describe(choice, output.layout))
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


def _warn_if_short(prepared: Prepared) -> None:
    job, split = prepared.job, prepared.split
    if split.steps >= FEW_UPDATES:
        return
    more = f"--epochs {math.ceil(FEW_UPDATES / split.epochs.steps)}"
    if job.settings.steps:
        more = f"--steps {FEW_UPDATES}"
    rate = job.objective.small_models_rate
    if rate and job.settings.learning_rate < rate and estimate.parameters(job.model) <= SMALL_MODEL:
        more += f" and --learning-rate {np.format_float_scientific(rate, trim='-', exp_digits=1)}"
    say(
        f"Warning: too few updates ({split.steps}) to teach the model much. To have it learn a "
        f"small file, start again with another --output, {more}."
    )


def _start_blank_rows(params: PyTree, inputs: dict[int, str]) -> PyTree:
    params, blank = embeddings.fill_blank_rows(params, np.array(list(inputs)))
    if blank:
        names = ", ".join(inputs[token] for token in blank[:MOST_TOKENS_NAMED])
        say(
            f"  The embeddings of {len(blank):,} of the data's tokens are zero, and start from the "
            f"mean of the others: {dataset.printable(names)}"
        )
    return params


def _explain_lack_of_memory(error: Exception, choice: Choice) -> str:
    detail = str(error)[:200]
    if not xla_gpu.is_out_of_pinned_memory(error):
        advice = f"Is another program using the GPU? Else run again with {_smaller_job(choice)}"
        return f"out of memory ({detail}). {advice}"
    advice = "Run again with --transfer direct, which trains within such a limit"
    if choice.layout.transfer == "direct":
        advice = "Under WSL2, raise `memory` in .wslconfig"
    return f"the driver will pin no more of the host's memory ({detail}). {advice}"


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
