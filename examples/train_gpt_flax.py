"""Trains a GPT with its optimizer on the host. With no arguments, a tiny one in about a minute."""

import dataclasses
import math
import sys
import time
import zlib
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from tqdm import tqdm

import corpus
import flags
import gpt
import guards
import jaxoffload
import pretrained
from corpus import Corpus, InputError, Tokenizer
from optax_loop import OptaxLoop
from report import Report

Trainer = jaxoffload.Trainer | OptaxLoop
HEARTBEAT_SECONDS = 30  # How soon the others stop when a process dies.
EXPECTED_ERRORS = (
    InputError,
    guards.DivergenceError,
    OSError,
    MemoryError,
    ImportError,
    jaxoffload.CheckpointError,
    jaxoffload.PeerError,
    jaxoffload.llm.InputError,  # A lazy weight whose file has gone.
)


def main(args: Namespace) -> None:
    if args.distributed:
        jax.distributed.initialize(
            args.coordinator,
            args.num_processes,
            args.process_id,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    model, params, tokenizer = choose_model(args)
    length = args.seq_len or model.config.context

    adamw = optax.adamw if args.mode == "optax" else jaxoffload.cpu_adamw  # The one-line change.
    optimizer = adamw(schedule(args, model.config), b2=0.99, weight_decay=0.1, mask=gpt.decays)

    options: dict[str, Any] = {"compute_dtype": args.dtype, "clip_norm": 1.0}
    if args.uses_trainer:  # The whole of ZeRO-Offload.
        options |= {
            "delay": jaxoffload.Delay() if args.mode == "delayed" else None,
            "state_dtype": args.state_dtype,
            "state_dir": args.state_dir,
            "stream_params": args.stream_params,
            "mesh": choose_mesh(args),
            "param_specs": gpt.tensor_parallel(params) if args.mesh else None,
        }
    if args.plan:
        batch = jax.ShapeDtypeStruct((args.batch_size, length + 1), np.int32)
        jaxoffload.plan(model.loss, params, optimizer, batch, gpu=args.plan, **options)
        return

    is_first = jax.process_index() == 0
    report = Report(args.metrics, args.plot) if is_first else Report(None, None)
    text = corpus.load(args.data, args.encoding, tokenizer, length)
    if args.export and is_first:
        pretrained.require_exportable(args.export)
    build = jaxoffload.Trainer if args.uses_trainer else OptaxLoop
    trainer = build(model.loss, params, optimizer, **options)
    size = sum(np.prod(leaf.shape) for leaf in jax.tree.leaves(params))
    say(
        f"{size:,} parameters, {len(text.tokens):,} tokens, mode {args.mode}, device "
        f"{jax.local_devices()[0].device_kind}, kernel {jaxoffload.kernel.isa()} on "
        f"{jaxoffload.kernel.num_threads()} threads"
    )

    train(args, trainer, model, text, report)
    if args.export:
        trained = trainer.params  # Every process takes part.
        if is_first:
            pretrained.export(args.export, model.config, trained, tokenizer)
    report.plot(f"{args.data.name if args.data else 'Python manual'}, {args.mode}")
    if args.sample_tokens:
        say("Sample:\n" + sample(args, trainer, model, text, tokenizer))
    trainer.close()


def choose_model(args: Namespace) -> tuple[gpt.GPT, Any, Tokenizer]:
    if args.init_from:
        model, params, tokenizer = pretrained.load(args.init_from)
        if (args.seq_len or 0) > model.config.context:
            raise InputError(
                f"{args.init_from} takes a --seq-len of {model.config.context} at most"
            )
        return model, params, tokenizer
    config = gpt.PRESETS[args.preset or "tiny"]
    model = gpt.GPT(dataclasses.replace(config, context=args.seq_len or config.context))
    return model, model.init_on_host(args.seed), corpus.Bytes()


def choose_mesh(args: Namespace) -> Any:
    if args.plan or not (args.mesh or args.distributed):
        return args.mesh  # A plan needs only its shape.
    shape = args.mesh or {"data": jax.device_count()}
    if (wanted := math.prod(shape.values())) != jax.device_count():
        raise InputError(f"--mesh has {wanted} devices, but JAX sees {jax.device_count()}")
    return jax.sharding.Mesh(np.reshape(jax.devices(), tuple(shape.values())), tuple(shape))


def schedule(args: Namespace, config: gpt.Config) -> optax.Schedule:
    """A new model's rate falls to a tenth. Fine-tuning keeps a small one."""
    peak = args.learning_rate or (5e-5 if args.init_from else 0.3 / config.width)
    warmup = min(40, args.steps // (10 if args.init_from else 5))
    warmup = warmup if args.warmup_steps is None else args.warmup_steps
    end = peak if args.init_from else peak / 10
    return optax.warmup_cosine_decay_schedule(
        peak / (warmup + 1), peak, warmup, max(args.steps, warmup + 1), end
    )


def train(args: Namespace, trainer: Trainer, model: gpt.GPT, text: Corpus, report: Report) -> None:
    held_out = text.validation_batches(args.batch_size, args.eval_batches)
    loss_fn = model.loss

    def validate() -> float:
        loss = float(np.mean([trainer.evaluate(loss_fn, batch) for batch in held_out]))
        say(f"Validation loss after {trainer.steps} steps: {loss:.4f}")
        return loss

    # Batches depend on these and the step alone, so they are all that resuming needs.
    data_order = {
        "--seed": args.seed,
        "--batch-size": args.batch_size,
        "--seq-len": text.length,
        "--data": zlib.crc32(text.tokens[:: len(text.tokens) // 4096 + 1].tobytes()),
    }
    if args.checkpoint and guards.resume(trainer, args.checkpoint, data_order):
        say(f"Resuming from step {trainer.steps}")
    report.start(resumed_at=trainer.steps)
    if not report.records:
        report.add(trainer.steps, val_loss=validate())
    probe = lambda: float(trainer.evaluate(loss_fn, held_out[0]))
    watchdog = guards.Watchdog(probe, model.config.vocabulary)

    steps, quiet = range(trainer.steps + 1, args.steps + 1), jax.process_index() > 0
    with tqdm(steps, initial=trainer.steps, total=args.steps, unit="step", disable=quiet) as bar:
        for step in bar:
            start = time.perf_counter()
            result = trainer.step(text.training_batch(args.seed, step, args.batch_size))
            loss, seconds = float(result.loss), time.perf_counter() - start
            speed = args.batch_size * text.length / seconds
            bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens/s", refresh=False)

            is_last = step == args.steps
            validates = is_last or step % args.eval_every == 0
            saves = args.checkpoint is not None and (is_last or step % args.save_every == 0)
            val_loss = validate() if validates else None
            report.add(step, result.phases, loss=loss, val_loss=val_loss, seconds=seconds)
            watchdog.check(step, loss, result.skipped, will_be_kept=is_last or saves)
            if saves:
                trainer.save(args.checkpoint, extra=data_order)


def sample(
    args: Namespace, trainer: Trainer, model: gpt.GPT, text: Corpus, tokenizer: Tokenizer
) -> str:
    """Continues the beginning of the held-out text."""

    def next_token(params: Any, window: jax.Array, filled: int, seed: int) -> jax.Array:
        logits = jax.numpy.asarray(model.apply({"params": params}, window[None]), "float32")
        return jax.random.categorical(
            jax.random.key(seed), logits[0, filled - 1, : tokenizer.size] / 0.8
        )

    tokens = text.tokens[text.boundary :][:8].tolist()
    for i in range(args.sample_tokens):
        recent = tokens[-text.length :]
        window = np.pad(np.array(recent, np.int32), (0, text.length - len(recent)))
        tokens.append(int(trainer.evaluate(next_token, window, len(recent), i)))
    # Control characters would be commands to the terminal.
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in tokenizer.decode(tokens))


def say(message: str) -> None:
    if jax.process_index() == 0:
        tqdm.write(message.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))


def run(argv: Sequence[str] | None = None) -> None:
    """`main` as a command: an expected error becomes one line and an exit status."""
    try:
        main(flags.parse(__doc__, argv))
    except EXPECTED_ERRORS as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    run()
