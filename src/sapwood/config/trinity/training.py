"""Trinity-RFT's algorithm, batch sizes and verl's optimiser, as the native `train` section."""

import math

from sapwood.config.trinity.document import VERL, Document
from sapwood.config.trinity.native import Native

ACTOR, OPTIM = f"{VERL}.actor_rollout_ref.actor", f"{VERL}.actor_rollout_ref.actor.optim"
LOSS_ARGS = "algorithm.policy_loss_fn_args"
WARMUP_STEPS = "buffer.trainer_input.sft_warmup_steps"
ADVANTAGES = {"grpo": "standardised", "opmd": "centred", "rloo": "leave_one_out"}
LOSSES = {"ppo": "clipped", "opmd": "opmd"}


def translate_training(document: Document, native: Native, kind: str) -> None:
    """`kind` is the `algorithm_type`."""
    own_loss = "ppo" if kind == "grpo" else kind
    loss = document.get("algorithm.policy_loss_fn", own_loss)
    if loss != own_loss and not {loss, own_loss} <= LOSSES.keys():
        document.refuse("algorithm.policy_loss_fn", f"{loss!r} does not go with algorithm_type {kind}. Remove it.")
    if (document.get("algorithm.sample_strategy", kind) == "mix") != (kind == "mix"):
        document.refuse("algorithm.sample_strategy", "`mix` and algorithm_type mix only go together. Remove it.")
    native.set("train.algorithm", kind, "algorithm.algorithm_type")
    if kind not in ("sft", "dpo"):
        _advantage(document, native, kind)
    _loss(document, native, kind, loss)
    _sizes(document, native, kind)
    _optimiser(document, native)


def _advantage(document: Document, native: Native, kind: str) -> None:
    key = document.first("algorithm.add_strategy", "algorithm.advantage_fn")
    advantage = document.get(key, "grpo" if kind == "mix" else kind)
    if advantage != "ppo":
        if kind == "ppo":
            native.set("train.algorithm", "grpo")  # Nothing would use the values.
        native.set("train.advantage", ADVANTAGES[advantage] if advantage != kind else None, key)
        if advantage == "grpo":
            native.copy("train.advantage_epsilon", f"{key}_args.epsilon", default=1e-6)
        if document.get("algorithm.repeat_times", 1) == 1 and document.get("mode") != "bench":
            document.refuse("algorithm.repeat_times", f"{advantage} compares the replies to a task. Use 2 or more.")
    elif kind == "ppo":
        native.copy("train.discount", f"{key}_args.gamma", default=1.0)
        native.copy("train.gae_lambda", f"{key}_args.lam", default=1.0)
        if document.get("model.critic_model_path") not in (None, document.get("model.model_path")):
            document.refuse("model.critic_model_path", "is not supported: values come from a head on the policy.")
    else:
        document.refuse(key, "ppo needs a critic, which only algorithm_type ppo has.")


def _loss(document: Document, native: Native, kind: str, loss: str) -> None:
    if loss in LOSSES and (loss == "opmd") != (kind == "opmd"):
        native.set("train.loss", LOSSES[loss], "algorithm.policy_loss_fn")
    if loss in ("ppo", "mix"):
        native.copy("train.clip_low", f"{LOSS_ARGS}.clip_range_low", f"{LOSS_ARGS}.clip_range")
        native.copy("train.clip_high", f"{LOSS_ARGS}.clip_range_high", f"{LOSS_ARGS}.clip_range", default=0.2)
    for own, key, argument in (("opmd", "opmd_tau", "tau"), ("mix", "mix_weight", "mu"), ("dpo", "dpo_beta", "beta")):
        if loss == own:
            native.copy(f"train.{key}", f"{LOSS_ARGS}.{argument}")
    if loss != "dpo":
        by_token = loss != "sft" or document.get(f"{LOSS_ARGS}.use_token_level_loss", True)
        native.set("train.average", "token" if by_token else "reply")

    estimator = document.get("algorithm.kl_loss_fn", "none" if kind == "sft" else "k2")
    if estimator != "none":
        native.set("train.kl_estimator", estimator, "algorithm.kl_loss_fn")
        native.copy("train.kl_coef", "algorithm.kl_loss_fn_args.kl_coef", default=0.001)
    if document.get("algorithm.entropy_loss_fn", "none" if kind == "sft" else "default") != "none":
        native.copy("train.entropy_coef", "algorithm.entropy_loss_fn_args.entropy_coef")


def _sizes(document: Document, native: Native, kind: str) -> None:
    tasks = document.get("buffer.batch_size", 1)
    repeats = 1 if kind == "dpo" else document.get("algorithm.repeat_times", 1)
    imitated = batch = tasks * repeats
    if kind == "mix":
        key = "algorithm.sample_strategy_args.expert_data_ratio"
        imitated = math.ceil(round(document.get(key, 0.5) * batch, 9))
        tasks, spare = divmod(batch - imitated, repeats)
        if spare or not tasks:
            document.refuse(
                key,
                f"it leaves {batch - imitated} of a batch's {batch} replies to be sampled, which is no whole number "
                f"of groups of {repeats}. Change it or buffer.batch_size.",
            )
    native.set("train.prompts_per_step", batch if kind == "sft" else tasks, "buffer.batch_size")
    warmup = document.get(WARMUP_STEPS, 0)
    native.set("train.sft_warmup_steps", warmup, WARMUP_STEPS)
    if warmup or kind == "mix":
        native.set("train.demonstrations_per_step", imitated)
    steps = document.get("buffer.total_steps")
    native.set("train.steps", steps and steps + warmup, "buffer.total_steps")
    if not steps:
        native.copy("train.epochs", "buffer.total_epochs")
    native.copy("train.max_steps", f"{VERL}.trainer.total_training_steps")
    native.set("train.save_every", document.get("trainer.save_interval") or None, "trainer.save_interval")
    native.copy("train.keep_checkpoints", f"{VERL}.trainer.max_actor_ckpt_to_keep")


def _optimiser(document: Document, native: Native) -> None:
    native.copy("train.learning_rate", f"{OPTIM}.lr")
    native.copy("train.weight_decay", f"{OPTIM}.weight_decay", default=0.01)
    native.copy("train.adam_betas", f"{OPTIM}.betas")
    native.copy("train.max_grad_norm", "trainer.actor_grad_clip", f"{ACTOR}.grad_clip")
    native.copy("train.passes", f"{ACTOR}.ppo_epochs")
    if rank := document.get(f"{VERL}.actor_rollout_ref.model.lora_rank"):
        native.set("train.lora_rank", rank)
        native.copy("train.lora_alpha", f"{VERL}.actor_rollout_ref.model.lora_alpha", default=16)

    length = max(document.get(f"{OPTIM}.total_training_steps", -1), 0) or None
    if document.get(f"{OPTIM}.warmup_style") == "cosine":
        native.set("train.schedule", "cosine")
        native.set("train.schedule_steps", length)
        native.copy("train.min_learning_rate_ratio", f"{OPTIM}.min_lr_ratio")
    warmup = document.get(f"{OPTIM}.lr_warmup_steps", -1)
    if warmup < 0:
        ratio = document.get(f"{OPTIM}.lr_warmup_steps_ratio", 0)
        length = length or document.get("buffer.total_steps", 0)
        if ratio and not length:
            document.refuse(f"{OPTIM}.lr_warmup_steps_ratio", "needs total_training_steps beside it. Set that.")
        warmup = int(ratio * length)
    native.set("train.warmup_steps", warmup)
