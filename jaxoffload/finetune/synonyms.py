"""What other tools call our flags, so that a refusal can name ours."""

import difflib
from collections.abc import Collection

_THEIRS = {
    "model": "base_model model_name model_name_or_path",
    "data": "dataset datasets dataset_name train_dataset train_file data_path",
    "output": "output_dir out_dir",
    "continue": "resume resume_from_checkpoint",
    "data_weights": "interleave_probs",
    "eval_data": "test_datasets eval_dataset validation_file",
    "held_out": "val_set_size val_size test_size",
    "template": "chat_template_path chat_template_jinja",
    "special_tokens": "tokens additional_special_tokens new_special_tokens",
    "lora_rank": "lora_r r rank lora use_lora use_peft adapter",
    "lora_alpha": "alpha",
    "lora_targets": "lora_target_modules target_modules lora_target lora_target_linear",
    "freeze": "unfrozen_parameters freeze_layers",
    "objective": "rl stage",
    "epochs": "num_epochs num_train_epochs n_epochs",
    "steps": "max_steps iters",
    "seq_len": "sequence_len max_length max_seq_length max_seq_len cutoff_len block_size",
    "batch_size": "micro_batch_size per_device_train_batch_size train_batch_size",
    "accumulate": "gradient_accumulation_steps grad_accum",
    "learning_rate": "lr",
    "schedule": "lr_scheduler lr_scheduler_type",
    "warmup": "warmup_steps warmup_ratio",
    "adam_betas": "adam_beta1 adam_beta2",
    "clip_norm": "max_grad_norm gradient_clipping",
    "balance_loss": "router_aux_loss_coef",
    "eval_every": "eval_steps",
    "keep_checkpoints": "save_total_limit",
    "keep_best": "load_best_model_at_end",
    "patience": "early_stopping_patience",
    "report_to": "wandb_project use_tensorboard",
    "dtype": "bf16 fp16 torch_dtype",
    "state_dtype": "optim optimizer",
    "attention": "attn_implementation flash_attention",
}
OURS = {theirs: ours for ours, names in _THEIRS.items() for theirs in names.split()}
_ALWAYS, _UNQUANTIZED = "That is always on", "The base is never quantized: it streams instead"
REMARKS = dict.fromkeys(("packing", "sample_packing", "gradient_checkpointing"), _ALWAYS)
REMARKS |= dict.fromkeys(("load_in_4bit", "load_in_8bit"), _UNQUANTIZED)
REMARKS["lora_dropout"] = "There is no dropout"


def explain(unknown: str, known: Collection[str], is_flag: bool = False) -> str:
    """A sentence on what to give in its place: a flag, or else a key."""
    name = unknown[:80].lstrip("-").partition("=")[0].replace("-", "_").lower()
    spell = lambda x: f"--{x.replace('_', '-')}" if is_flag else x
    if name in REMARKS:
        return REMARKS[name]
    if OURS.get(name) in known:
        return f"Here that is {spell(OURS[name])}"
    return f"The nearest is {spell(*difflib.get_close_matches(name, known, 1, 0))}"
