"""What a user should know before a run, and what to do when one fails."""

import contextlib
import math
import shlex
from collections.abc import Iterator

import jax
import numpy as np

from jaxoffload._compat import xla_gpu
from jaxoffload._errors import InputError
from jaxoffload.finetune.console import say
from jaxoffload.finetune.data import dataset
from jaxoffload.finetune.preparing import Prepared
from jaxoffload.finetune.running import best
from jaxoffload.finetune.running.output import Output
from jaxoffload.finetune.settings import Settings
from jaxoffload.finetune.sizing import estimate
from jaxoffload.finetune.start import Weights
from jaxoffload.fit.search import Choice

FEW_UPDATES = 30  # Adam moves a weight by about the learning rate in each.
SMALL_MODEL = 200_000_000  # The rate that teaches such a model a small file would harm a large one.
MOST_TOKENS_NAMED = 8


def warn_if_short(prepared: Prepared) -> None:
    job, split = prepared.job, prepared.split
    if split.steps >= FEW_UPDATES:
        return
    more = f"--epochs {math.ceil(FEW_UPDATES / split.epochs.steps)}"
    if job.settings.steps:
        more = f"--steps {FEW_UPDATES}"
    rate = job.objective.small_models_rate
    if (
        rate
        and not job.roles.borrows
        and job.settings.learning_rate < rate
        and estimate.parameters(job.model) <= SMALL_MODEL
    ):
        more += f" and --learning-rate {np.format_float_scientific(rate, trim='-', exp_digits=1)}"
    say(
        f"Warning: too few updates ({split.steps}) to teach the model much. To have it learn a "
        f"small file, start again with another --output, {more}."
    )


def note_new_rows(weights: Weights, inputs: dict[int, str]) -> None:
    if blank := weights.blank:
        names = ", ".join(inputs[token] for token in blank[:MOST_TOKENS_NAMED])
        say(
            f"  The embeddings of {len(blank):,} of the data's tokens are zero, and start from the "
            f"mean of the others: {dataset.printable(names)}"
        )
    if weights.model.config.tuning.whole:
        say("  The embedding and the head train in full, for the tokens that are new to the model.")


@contextlib.contextmanager
def explaining_memory(choice: Choice) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not xla_gpu.is_out_of_memory(error):
            raise
        raise InputError(_explain_lack_of_memory(error, choice)) from None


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


def after_divergence(settings: Settings, output: Output) -> str:
    advice = (
        "No model is exported. Start again with another --output and --learning-rate "
        f"{settings.learning_rate / 10:g}"
    )
    kept = best.kept(output) if settings.keep_best else None
    least_harmed = min(reversed(output.saved()), key=lambda saved: saved.harm or 0, default=None)
    if saved := kept[0] if kept else least_harmed:
        command = f"python -m jaxoffload export --output {shlex.quote(str(output.folder))}"
        advice += f", or take the model of step {saved.step} with: {command} --step {saved.step}"
    return advice
