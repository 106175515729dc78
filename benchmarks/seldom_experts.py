"""What packed state costs experts that are seldom chosen, whose gradient is zero in many updates.

A small mixture learns a text's bytes, from so few at a time that most experts get none.
"""

import argparse
from pathlib import Path

import numpy as np
import optax

import jaxoffload
from jaxoffload import llm
from jaxoffload.finetune.objectives.supervised import Loss

MODEL = {"model_type": "qwen3_moe", "num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 256}
MODEL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
MODEL |= {"num_experts": 64, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODEL |= {"norm_topk_prob": True}
LENGTH, RATE, BALANCE_LOSS = 32, 1e-3, 0.01


def batch_of(text: np.ndarray, rows: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    positions = np.tile(np.arange(LENGTH), (rows, 1))
    places = rng.integers(len(text) - LENGTH, size=(rows, 1)) + positions
    batch = {"tokens": text[places], "targets": text[places + 1], "positions": positions}
    return batch | {"segments": np.ones_like(places), "weights": np.ones(places.shape, np.float32)}


def train(text: np.ndarray, state_dtype: str, steps: int, seed: int) -> tuple[float, float]:
    """The held-out loss, and the share of the experts that an update leaves idle."""
    model, rng, cut = llm.describe(MODEL), np.random.default_rng(seed), len(text) * 9 // 10
    optimizer = jaxoffload.cpu_adamw(optax.cosine_decay_schedule(RATE, steps, 0.1))
    job = Loss(model, BALANCE_LOSS), model.random_params(seed), optimizer
    with jaxoffload.Trainer(*job, has_aux=True, clip_norm=1.0, state_dtype=state_dtype) as trainer:
        results = (trainer.step(batch_of(text[:cut], 1, rng)) for _ in range(steps))
        idle = np.mean([float(result.aux["idle_experts"]) for result in results])
        held_out = batch_of(text[cut:], 512, np.random.default_rng(0))
        return float(trainer.evaluate(model.loss, held_out)), float(idle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    text = np.fromfile(args.data, np.uint8).astype(np.int32)

    print("| State | Idle experts | Held-out loss by seed | Mean | Against float32 |")
    print("|---" * 5 + "|")
    means = []
    for dtype in ("float32", "int8"):
        runs = [train(text, dtype, args.steps, seed) for seed in range(args.seeds)]
        losses, idle = np.transpose(runs)
        means.append(losses.mean())
        cells = f"{idle.mean():.0%} | {', '.join(f'{x:.3f}' for x in losses)} | {means[-1]:.3f}"
        print(f"| {dtype} | {cells} | {means[-1] / means[0] - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
