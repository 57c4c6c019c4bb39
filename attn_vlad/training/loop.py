"""The one training loop: k-means initialisation, a frozen stage, then fine-tuning."""

import time
from functools import partial
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, gather_object
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from ..data.samples import Features, Samples
from ..files import PathLike
from ..models import Model
from .batches import Batch, Loader, mix
from .caching import cached
from .checkpoints import Checkpoint, load_checkpoint, run_settings, save_checkpoint
from .initialization import initialize
from .objectives import Objective
from .pretext import Pretext
from .recipe import Recipe
from .reporting import Reporter
from .stages import Stage, precision, set_rates

CHECKPOINT, MODEL = "checkpoint.safetensors", "model"
_MAX_GRADIENT_NORM = 5.0


def train(
    model: Model,
    objective: Objective,
    training: Samples,
    validation: Samples,
    output: PathLike | None = None,
    recipe: Recipe = Recipe(),  # noqa: B008
) -> dict[str, float]:
    """Train `model` in place, on all processes that torchrun or accelerate started, and return its validation metrics.

    `output` receives a checkpoint, TensorBoard logs, and at the end the folder "model" for `load_model`. If it holds a
    checkpoint already, the run resumes from there and ends as it would have without the break.
    """
    run = _Run(model, objective, training, validation, None if output is None else Path(output), recipe)
    try:
        return run.train()
    finally:
        run.reporter.close()


class _Run:
    def __init__(
        self,
        model: Model,
        objective: Objective,
        training: Samples,
        validation: Samples,
        output: Path | None,
        recipe: Recipe,
    ) -> None:
        if isinstance(training, Features) and recipe.epochs:
            raise ValueError(f"cached features cannot train the backbone: expected epochs=0, got {recipe.epochs}")
        if isinstance(training, Features) and isinstance(objective, Pretext):
            raise ValueError("a self-supervised objective alters pixels: expected images, got cached features")
        # Precision is left to `Stage`: accelerate would fix it for the rest of the process.
        self.accelerator = Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="no")
        device = self.accelerator.device
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision(recipe, device) == torch.float16)
        self.model, self.objective, self.output, self.recipe = model.to(device), objective, output, recipe
        self.loaders = [Loader(samples, self.accelerator, recipe.workers) for samples in (training, validation)]
        self.trainable = [parameter for parameter in model.backbone.parameters() if parameter.requires_grad]
        self.settings = run_settings(model, objective, self.loaders[0], recipe)
        self.resumed = self._resume()
        self.reporter = Reporter(output if self.accelerator.is_main_process else None)

    def train(self) -> dict[str, float]:
        recipe, metrics = self.recipe, None
        if self.resumed is None:
            if self.accelerator.is_main_process:
                self.reporter.say("initialising from the training data")
                initialize(self.model, self.loaders[0], recipe)
            broadcast(list(self.model.state_dict().values()))
            if self.output is not None and self.model.head is None:
                self._report(0, self._validate(Stage(self.model, recipe, True), self.loaders[1]))
        first = 0 if self.resumed is None else self.resumed.epoch
        for frozen, epochs in (
            (True, range(recipe.frozen_epochs)),
            (False, range(recipe.frozen_epochs, recipe.frozen_epochs + recipe.epochs)),
        ):
            if epochs and first < epochs.stop:
                metrics = self._stage(frozen, epochs, max(first, epochs.start))
        if metrics is None:
            metrics = self._validate(Stage(self.model, recipe, True), self.loaders[1])
        if self.output is not None and self.accelerator.is_main_process:
            self.model.save_pretrained(self.output / MODEL)
        self.accelerator.wait_for_everyone()
        self.model.eval()
        return metrics | {
            "skipped": len(set(gather_object([fault for loader in self.loaders for fault in loader.broken])))
        }

    def _resume(self) -> Checkpoint | None:
        """Only the first process needs to see the output folder."""
        found = None
        if self.output is not None and self.accelerator.is_main_process:
            if (self.output / CHECKPOINT).exists():
                found = load_checkpoint(self.output / CHECKPOINT, self.settings)
            elif (self.output / MODEL).exists():
                raise FileExistsError(f"{self.output / MODEL} would be overwritten; choose another output folder")
            self.output.mkdir(parents=True, exist_ok=True)
        if (checkpoint := gather_object([found])[0]) is not None:
            try:
                self.model.load_state_dict(checkpoint.model)
            except RuntimeError as error:
                raise ValueError(f"{CHECKPOINT} in {self.output} does not fit the model: {error}") from error
        return checkpoint

    def _stage(self, frozen: bool, epochs: range, first: int) -> dict[str, float]:
        accelerator, recipe = self.accelerator, self.recipe
        for parameter in self.trainable:
            parameter.requires_grad_(not frozen)
        if not frozen and not recipe.freeze_batch_norm and accelerator.num_processes > 1 and torch.cuda.is_available():
            convert_sync_batchnorm(self.model)  # torch's own would drop the activation that timm fuses into a norm.
        stage = Stage(self.model, recipe, frozen)
        may_cache = frozen and not isinstance(self.objective, Pretext)
        training, validation = cached(self.loaders, stage, self.reporter) if may_cache else self.loaders
        optimizer, skip = stage.optimizer(), 0
        if self.resumed is not None and self.resumed.epoch == first and (first > epochs.start or self.resumed.step):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self.resumed.optimizer})
            skip = self.resumed.step
        if self.resumed is not None and self.resumed.scaler:
            self.scaler.load_state_dict(self.resumed.scaler)
        self.resumed = None
        prepared = accelerator.prepare(stage)

        for epoch in range(first, epochs.stop):
            started = time.monotonic()
            measured = self._epoch(prepared.train(), optimizer, training, epoch, epochs, skip)
            skip = 0
            self._save(optimizer, epoch + 1, 0)
            if self.output is not None or epoch + 1 == epochs.stop:
                metrics = self._validate(stage, validation)
                self._report(epoch + 1, measured | metrics | {"seconds": time.monotonic() - started})
        for parameter in self.trainable:
            parameter.requires_grad_(True)
        if accelerator.num_processes > 1:
            accelerator.free_memory()  # Or this stage's DDP hooks would outlive it.
        return metrics

    def _report(self, epoch: int, values: dict[str, float]) -> None:
        self.reporter.record(epoch, values)
        figures = ", ".join(f"{name} {value:.2f}" for name, value in values.items())
        self.reporter.say(f"epoch {epoch}/{self.recipe.frozen_epochs + self.recipe.epochs}: {figures}")

    def _epoch(
        self,
        prepared: nn.Module,
        optimizer: torch.optim.Optimizer,
        loader: Loader,
        epoch: int,
        epochs: range,
        skip: int,
    ) -> dict[str, float]:
        accelerator, labels, seed = self.accelerator, loader.samples.labels, mix(self.recipe.seed, epoch)
        batches = self.objective.batches(labels, self.recipe.batch_size, torch.Generator().manual_seed(seed))
        total = torch.zeros((), device=accelerator.device)
        started = saved = ready = time.monotonic()
        waited = 0.0
        steps = self.reporter.track(loader.load(batches[skip:], seed), len(batches) - skip, f"epoch {epoch + 1}")
        for step, batch in enumerate(steps, skip):
            waited += time.monotonic() - ready
            torch.manual_seed(mix(seed, step, accelerator.process_index))  # For dropout.
            set_rates(optimizer, (epoch - epochs.start) * len(batches) + step, len(epochs) * len(batches))
            outputs, targets, _ = self._predict(prepared, loader, batch, mix(seed, step))
            loss = self.objective.loss(outputs, targets) if len(targets) else outputs.sum()
            # Each process holds one part of the gradient, and DDP averages where it should add.
            self.scaler.scale(loss * accelerator.num_processes).backward()
            self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(prepared.parameters(), _MAX_GRADIENT_NORM)
            self.scaler.step(optimizer)
            self.scaler.update()
            optimizer.zero_grad()
            total += loss.detach()
            if (ready := time.monotonic()) - saved > 60 * self.recipe.checkpoint_minutes and step + 1 < len(batches):
                self._save(optimizer, epoch, step + 1)
                saved = ready = time.monotonic()
        if not total.isfinite():
            raise FloatingPointError(f"the loss is not finite in epoch {epoch + 1}; lower the learning rates")
        return {
            "loss": float(total) / (len(batches) - skip),
            "share of time loading": waited / (time.monotonic() - started),
        }

    def _predict(self, module: nn.Module, loader: Loader, batch: Batch, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs, targets and sample numbers of the whole batch, from all processes."""
        targets = None
        if isinstance(self.objective, Pretext):
            pose = partial(self.objective.pose, generator=torch.Generator().manual_seed(seed))
            batch, targets = loader.alter(batch, pose)
        outputs, numbers = loader.gather(module(batch.x, batch.mask).float(), batch)
        return outputs, loader.labels[numbers] if targets is None else targets, numbers

    @torch.no_grad()
    def _validate(self, stage: Stage, loader: Loader) -> dict[str, float]:
        stage.eval()
        results = [
            [part.cpu() for part in self._predict(stage, loader, batch, step)]
            for step, batch in enumerate(loader.in_order(self.recipe.batch_size))
        ]
        return self.objective.metrics(*map(torch.cat, zip(*results, strict=True)))

    def _save(self, optimizer: torch.optim.Optimizer, epoch: int, step: int) -> None:
        if self.output is not None and self.accelerator.is_main_process:
            weights, scaler = self.model.state_dict(), self.scaler.state_dict() or None
            if not all(tensor.isfinite().all() for tensor in self.model.parameters()):
                raise FloatingPointError("the weights are no longer finite; the last checkpoint is kept")
            state = Checkpoint(epoch, step, weights, optimizer.state_dict()["state"], scaler)
            save_checkpoint(self.output / CHECKPOINT, state, self.settings)
