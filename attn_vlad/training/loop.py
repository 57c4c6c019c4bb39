"""The one training loop: k-means initialisation, a frozen stage, then fine-tuning."""

import logging
import math
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast, gather_object
from timm.layers import convert_sync_batchnorm
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.optim import Optimizer

from ..data.samples import Features, Samples
from ..files import PathLike
from ..models import Model
from .batches import Batch, Loader, create_accelerator, open_loaders
from .caching import cached
from .checkpoints import (
    CHECKPOINT,
    Checkpoint,
    Progress,
    check_same_run,
    load_checkpoint,
    run_settings,
    save_checkpoint,
)
from .initialization import has_new_head, initialize
from .mixing import mixed
from .objectives import Classification, MetricLearning, Objective
from .optimizers import create_optimizer, moments, restore_moments
from .pretext import Pretext
from .rates import parameter_rates, set_rates, with_default_rates
from .recipe import Recipe
from .reporting import Reporter
from .stages import Stage, precision
from .validation import count_broken, each_result, predict, validate, views
from .workers import derived_seed

MODEL = "model"
_MAX_GRADIENT_NORM = 5.0
_HEADLINES = ("top-1", "recall@1")


def train(
    model: Model,
    objective: Objective,
    training: Samples,
    validation: Samples,
    output: PathLike | None = None,
    recipe: Recipe = Recipe(),  # noqa: B008
) -> dict[str, float]:
    """Train `model` in place, on all processes that torchrun or accelerate started, and return its validation metrics.

    The model is that of the last epoch: the validation data chooses nothing.

    Args:
        model: from `create_model` or `load_model`. What is not yet fitted is first fitted to `training`.
        objective: such as `Classification` or `MetricLearning`.
        training: `Images`, `Clips` or `Features`, or anything else that follows `Samples`.
        validation: the same, or `WholePhotos`.
        output: a folder for the checkpoint, TensorBoard logs, and at the end the folder "model" for `load_model`. If
            it holds a checkpoint already, the run resumes from there and ends as it would have without the break.
        recipe: the epochs, the learning rates and the loop's other settings.

    Returns:
        The objective's metrics, and as "skipped" the number of broken files.

    Examples:
        >>> from attn_vlad.data.samples import Features
        >>> from attn_vlad.training import Classification, Recipe, train
        >>> model = av.create_model("five_conv", "avg", num_classes=2, pretrained=False)
        >>> labels = torch.arange(16) % 2
        >>> features, _ = model.local_features(torch.randn(16, 3, 32, 32) + labels.view(16, 1, 1, 1))
        >>> data = Features(features.detach(), None, labels)
        >>> list(train(model, Classification(), data, data, recipe=Recipe(frozen_epochs=2, epochs=0)))
        ['top-1', 'top-5', 'skipped']
    """
    if isinstance(training, Features) and recipe.epochs:
        raise ValueError(f"cached features cannot train the backbone: expected epochs=0, got {recipe.epochs}")
    if isinstance(training, Features) and (isinstance(objective, Pretext) or recipe.mixes):
        raise ValueError("self-supervision, mixup and CutMix alter pixels: expected images, got cached features")
    if recipe.mixes and not isinstance(objective, Classification):
        raise ValueError(f"mixup and CutMix are for classification, got the objective {type(objective).__name__}")
    if isinstance(objective, Classification) and (classes := getattr(training, "classes", None)):
        if len(classes) > model.num_classes:
            raise ValueError(f"the data has {len(classes)} classes, and the model has {model.num_classes}")
        model.class_names = list(classes) if len(classes) == model.num_classes else None
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with open_loaders([training, *views(validation)], create_accelerator(), recipe.workers) as loaders:
        run = _Run(model, objective, loaders, None if output is None else Path(output), recipe)
        try:
            return run.train()
        finally:
            run.reporter.close()
            for parameter in trainable:
                parameter.requires_grad_(True)


class _Run:
    def __init__(
        self,
        model: Model,
        objective: Objective,
        loaders: list[Loader],
        output: Path | None,
        recipe: Recipe,
    ) -> None:
        self.loaders, self.accelerator = loaders, loaders[0].accelerator
        device = self.accelerator.device
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision(recipe, device) == torch.float16)
        self.model, self.objective, self.output = model.to(device), objective, output
        self.average: ModelEmaV3 | None = None
        self.most_alike: Tensor | None = None
        self.resumed = self._find_checkpoint()
        stored = {} if self.resumed is None else self.resumed.progress.run
        self.recipe = with_default_rates(recipe, model, stored)
        if isinstance(objective, MetricLearning) and stored.get("loss"):
            objective.loss_settings = stored["loss"]
        settings = {} if output is None else run_settings(model, objective, self.loaders[0], self.recipe)
        if self.resumed is None:
            self.progress = Progress(settings, parameter_rates(model, self.recipe))
        else:
            self._resume(self.resumed, settings)
        self.reporter = Reporter(output if self.accelerator.is_main_process else None)

    def train(self) -> dict[str, float]:
        recipe, metrics = self.recipe, None
        if self.resumed is None:
            self._begin()
        if isinstance(self.objective, MetricLearning):
            self._mine(self.objective)
        if recipe.ema:
            self.average = ModelEmaV3(self.model, recipe.ema, use_warmup=True)
            if self.resumed is not None:
                self.average.module.load_state_dict(self.resumed.average)
        rates = [f"{name} {value:g}" for name, value in vars(recipe).items() if name.endswith("_lr")]
        self.reporter.say("learning rates: " + ", ".join(rates))
        fine_tuning = range(recipe.frozen_epochs, recipe.frozen_epochs + recipe.epochs)
        if self.progress.epoch < recipe.frozen_epochs:
            metrics = self._stage(range(recipe.frozen_epochs), frozen=True)
        if self.progress.epoch < fine_tuning.stop:
            if recipe.frozen_epochs and not self.progress.has_begun(fine_tuning.start):
                self.progress.scores["fine-tuning"] = metrics or self._validate(self.loaders[1:])
            metrics = self._stage(fine_tuning, frozen=False)
        metrics = metrics or self._validate(self.loaders[1:])
        if self.average is not None:
            self.model.load_state_dict(self.average.module.state_dict())
        if self.accelerator.is_main_process:
            self._warn_of_harm(metrics)
            if self.output is not None:
                self.model.save_pretrained(self.output / MODEL)
        self.accelerator.wait_for_everyone()
        self.model.eval()
        return metrics | {"skipped": count_broken(self.loaders)}

    def _find_checkpoint(self) -> Checkpoint | None:
        """Only the first process needs to see the output folder."""
        found = None
        if self.output is not None and self.accelerator.is_main_process:
            if (self.output / CHECKPOINT).exists():
                found = load_checkpoint(self.output / CHECKPOINT, self.model)
            elif (self.output / MODEL).exists():
                raise FileExistsError(f"{self.output / MODEL} would be overwritten; choose another output folder")
            self.output.mkdir(parents=True, exist_ok=True)
        return gather_object([found])[0]

    def _resume(self, checkpoint: Checkpoint, settings: dict[str, Any]) -> None:
        path = Path(self.output or "") / CHECKPOINT
        check_same_run(path, checkpoint.progress.run, settings)
        try:
            self.model.load_state_dict(checkpoint.model)
        except RuntimeError as error:
            raise ValueError(f"{path} does not fit the model: {error}") from error
        self.progress, self.most_alike = checkpoint.progress, checkpoint.most_alike
        self.progress.run = settings
        if self.progress.scaler:
            self.scaler.load_state_dict(self.progress.scaler)

    def _begin(self) -> None:
        would_guess = has_new_head(self.model)
        if self.accelerator.is_main_process:
            self.reporter.say("initialising from the training data")
            initialize(self.model, self.loaders[0], self.recipe)
        broadcast(list(self.model.state_dict().values()))
        if not would_guess:
            self.progress.scores["training"] = self._validate(self.loaders[1:])
            self._report(0, self.progress.scores["training"])

    def _mine(self, objective: MetricLearning) -> None:
        """Once in a run, so that a resumed epoch has the same batches."""
        loader = self.loaders[0]
        if self.most_alike is None and objective.lacks_headings(loader.samples.labels):
            self.reporter.say("headings are missing: matching each photo with the most similar one nearby")
            results = each_result(Stage(self.model, self.recipe, frozen=True), objective, loader)
            described = ((outputs, numbers) for outputs, _, numbers in results)
            self.most_alike = objective.find_most_alike(described, loader.samples.labels, self.model.out_features)
        objective.most_alike = self.most_alike

    def _stage(self, epochs: range, frozen: bool) -> dict[str, float]:
        accelerator, recipe, progress = self.accelerator, self.recipe, self.progress
        roles = self.model.parameter_roles()
        for name, parameter in self.model.named_parameters():
            is_held = frozen and roles[name] == "backbone"
            parameter.requires_grad_(name in progress.rates and not is_held)
        if not frozen and not recipe.freeze_batch_norm and accelerator.num_processes > 1 and torch.cuda.is_available():
            convert_sync_batchnorm(self.model)  # torch's own would drop the activation that timm fuses into a norm.
        stage = Stage(self.model, recipe, frozen)
        may_cache = frozen and not isinstance(self.objective, Pretext)
        training, *validation = cached(self.loaders, stage, self.reporter) if may_cache else self.loaders
        optimizer = create_optimizer(self.model, progress.rates)
        if self.resumed is not None and progress.has_begun(epochs.start):
            restore_moments(optimizer, self.model, self.resumed.optimizer)
        self.resumed = None
        prepared = accelerator.prepare(stage)
        if recipe.compile:
            prepared = torch.compile(prepared)

        while progress.epoch < epochs.stop:
            started = time.monotonic()
            measured = self._epoch(prepared.train(), optimizer, training, epochs)
            progress.epoch, progress.step = progress.epoch + 1, 0
            self._save(optimizer)
            if self.output is not None or progress.epoch == epochs.stop:
                metrics = self._validate(validation)
                self._report(progress.epoch, measured | metrics | {"seconds": time.monotonic() - started})
        if accelerator.num_processes > 1:
            accelerator.free_memory()  # Or this stage's DDP hooks would outlive it.
        return metrics

    def _epoch(self, prepared: nn.Module, optimizer: Optimizer, loader: Loader, epochs: range) -> dict[str, float]:
        accelerator, recipe, progress = self.accelerator, self.recipe, self.progress
        seed = derived_seed(recipe.seed, progress.epoch)
        batches = self.objective.batches(loader.samples.labels, recipe.batch_size, torch.Generator().manual_seed(seed))
        # The release that wrote the checkpoint may have formed more batches.
        skip = min(progress.step, len(batches) - 1)
        steps = math.ceil(len(batches) / recipe.accumulate)
        total_loss = torch.zeros((), device=accelerator.device)
        started = saved = ready = time.monotonic()
        waited = 0.0
        loaded = loader.load(batches[skip:], seed)
        tracked = self.reporter.track(loaded, len(batches) - skip, f"epoch {progress.epoch + 1}")
        for number, batch in enumerate(tracked, skip):
            waited += time.monotonic() - ready
            step = number // recipe.accumulate
            batches_in_step = min(recipe.accumulate, len(batches) - step * recipe.accumulate)
            ends_step = number % recipe.accumulate == batches_in_step - 1
            torch.manual_seed(derived_seed(seed, number, accelerator.process_index))  # For dropout.
            with nullcontext() if ends_step else accelerator.no_sync(prepared):
                loss = self._loss(prepared, loader, batch, derived_seed(seed, number))
                # Each process holds one part of the gradient, and DDP averages where it should add.
                self.scaler.scale(loss * accelerator.num_processes / batches_in_step).backward()
            total_loss += loss.detach()
            if ends_step:
                set_rates(optimizer, (progress.epoch - epochs.start) * steps + step, len(epochs) * steps)
                self._update(optimizer)
                progress.step = number + 1
                if time.monotonic() - saved > 60 * recipe.checkpoint_minutes and progress.step < len(batches):
                    self._save(optimizer)
                    saved = time.monotonic()
            ready = time.monotonic()
        if not total_loss.isfinite():
            raise FloatingPointError(f"the loss is not finite in epoch {progress.epoch + 1}; lower the learning rates")
        return {
            "loss": float(total_loss) / (len(batches) - skip),
            "share of time loading": waited / (time.monotonic() - started),
        }

    def _loss(self, module: nn.Module, loader: Loader, batch: Batch, seed: int) -> Tensor:
        shares = None
        if self.recipe.mixes and not isinstance(loader.samples, Features):
            labels = loader.labels[loader.gather(batch.numbers, batch)[1]]
            change = partial(mixed, labels=labels, classes=self.model.num_classes, recipe=self.recipe, seed=seed)
            batch, shares = loader.alter(batch, change)
        outputs, targets, _ = predict(module, self.objective, loader, batch, seed)
        if len(targets) == 0:  # Every file was broken, but DDP still waits for a backward pass.
            return outputs.sum()
        return self.objective.loss(outputs, targets if shares is None else shares)

    def _update(self, optimizer: Optimizer) -> None:
        self.scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_GRADIENT_NORM)
        self.scaler.step(optimizer)
        self.scaler.update()
        optimizer.zero_grad()
        self.progress.updates += 1
        if self.average is not None:
            self.average.update(self.model, self.progress.updates)

    def _validate(self, loaders: list[Loader]) -> dict[str, float]:
        model = self.model if self.average is None else self.average.module
        return validate(Stage(model, self.recipe, frozen=True), self.objective, loaders)

    def _report(self, epoch: int, values: dict[str, float]) -> None:
        self.reporter.record(epoch, values)
        figures = ", ".join(f"{name} {value:.2f}" for name, value in values.items())
        self.reporter.say(f"epoch {epoch}/{self.recipe.frozen_epochs + self.recipe.epochs}: {figures}")

    def _warn_of_harm(self, metrics: dict[str, float]) -> None:
        for phase, before in self.progress.scores.items():
            for name in _HEADLINES:
                if name in metrics and metrics[name] < before[name]:
                    logging.getLogger("attn_vlad").warning(
                        f"{phase} made the model worse: {name} fell from {before[name]:.2f} to {metrics[name]:.2f}. "
                        "Try lower learning rates, or fewer of the backbone's blocks"
                    )

    def _save(self, optimizer: Optimizer) -> None:
        if self.output is not None and self.accelerator.is_main_process:
            if not all(tensor.isfinite().all() for tensor in self.model.parameters()):
                raise FloatingPointError("the weights are no longer finite; the last checkpoint is kept")
            self.progress.scaler = self.scaler.state_dict() or None
            average = {} if self.average is None else self.average.module.state_dict()
            state = self.model.state_dict(), moments(optimizer, self.model), average, self.most_alike
            save_checkpoint(self.output / CHECKPOINT, Checkpoint(self.progress, *state))
