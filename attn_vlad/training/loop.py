"""The one training loop: k-means initialisation, a frozen stage, then fine-tuning."""

import time
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, gather_object
from torch import Tensor, nn

from ..data.samples import Features, Samples
from ..files import PathLike
from ..layers import VLAD
from ..models import Model
from ..models.saving import model_config
from ..ops import has_bfloat16
from .batches import Batch, Loader, mix
from .checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from .objectives import Objective
from .recipe import Recipe
from .reporting import Reporter
from .stages import Stage, set_rates

CHECKPOINT, MODEL = "checkpoint.safetensors", "model"
_INITIAL_IMAGES, _INITIAL_CLIPS = 512, 128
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
        gpu = torch.cuda.is_available()
        half = "bf16" if has_bfloat16(torch.device("cuda" if gpu else "cpu")) else "fp16" if gpu else "no"
        self.accelerator = Accelerator(cpu=not gpu, mixed_precision=half if recipe.mixed_precision else "no")
        self.model, self.objective, self.output, self.recipe = (
            model.to(self.accelerator.device),
            objective,
            output,
            recipe,
        )
        self.loaders = [Loader(samples, self.accelerator, recipe.workers) for samples in (training, validation)]
        self.trainable = [parameter for parameter in model.backbone.parameters() if parameter.requires_grad]
        incidental = ("workers", "checkpoint_minutes")
        self.settings = {name: value for name, value in asdict(recipe).items() if name not in incidental}
        self.settings |= {"model": model_config(model), "labels": zlib.crc32(training.labels.numpy().tobytes())}
        self.resumed = self._resume()
        self.reporter = Reporter(output if self.accelerator.is_main_process else None)

    def train(self) -> dict[str, float]:
        recipe, metrics = self.recipe, None
        if self.resumed is None:
            self._initialise()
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
            self.model.load_state_dict(checkpoint.model)
        return checkpoint

    def _initialise(self) -> None:
        """The first process fits the vocabulary, unless the model has one, and all start from its weights."""
        model, recipe, loader = self.model, self.recipe, self.loaders[0]
        if self.accelerator.is_main_process and (not isinstance(model.pool, VLAD) or model.pool.has_random_centroids):
            self.reporter.say("initialising from the training data")
            order = torch.randperm(len(loader.samples), generator=torch.Generator().manual_seed(recipe.seed))
            order = order[: _INITIAL_CLIPS if loader.has_clips else _INITIAL_IMAGES]
            batches = loader.load(order.tensor_split(-(-len(order) // recipe.batch_size)), shared=False)
            options: dict[str, Any] = {"seed": recipe.seed, "sharpness": recipe.sharpness}
            if isinstance(loader.samples, Features):
                model.init_from_local_features(((batch.x.float(), batch.mask) for batch in batches), **options)
            else:
                model.init_from_data(((model.preprocessing.normalize(b.x), b.mask) for b in batches), **options)
        broadcast(list(model.state_dict().values()))

    def _stage(self, frozen: bool, epochs: range, first: int) -> dict[str, float]:
        accelerator, recipe = self.accelerator, self.recipe
        for parameter in self.trainable:
            parameter.requires_grad_(not frozen)
        if not frozen and not recipe.freeze_batch_norm and accelerator.num_processes > 1 and torch.cuda.is_available():
            nn.SyncBatchNorm.convert_sync_batchnorm(self.model)
        stage = Stage(self.model, recipe, frozen)
        training, validation = self._cached(stage) if frozen else self.loaders
        optimizer, skip = stage.optimizer(), 0
        if self.resumed is not None and self.resumed.epoch == first and (first > epochs.start or self.resumed.step):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self.resumed.optimizer})
            skip = self.resumed.step
        if self.resumed is not None and self.resumed.scaler and accelerator.scaler is not None:
            accelerator.scaler.load_state_dict(self.resumed.scaler)
        self.resumed = None
        prepared, optimizer = accelerator.prepare(stage, optimizer)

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
        labels, total = labels.to(accelerator.device), torch.zeros((), device=accelerator.device)
        started = saved = ready = time.monotonic()
        waited = 0.0
        steps = self.reporter.track(loader.load(batches[skip:], seed), len(batches) - skip, f"epoch {epoch + 1}")
        for step, batch in enumerate(steps, skip):
            waited += time.monotonic() - ready
            torch.manual_seed(mix(seed, step, accelerator.process_index))  # For dropout.
            set_rates(optimizer, (epoch - epochs.start) * len(batches) + step, len(epochs) * len(batches))
            outputs, numbers = self._gather(prepared(batch.x, batch.mask), batch)
            loss = self.objective.loss(outputs, labels[numbers]) if len(numbers) else outputs.sum()
            # Each process holds one part of the gradient, and DDP averages where it should add.
            accelerator.backward(loss * accelerator.num_processes)
            accelerator.clip_grad_norm_(prepared.parameters(), _MAX_GRADIENT_NORM)
            optimizer.step()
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

    def _gather(self, values: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """All processes' values and sample numbers, without filler. This process's values keep their gradient."""
        parts = list(self.accelerator.gather(values.detach().contiguous()).chunk(self.accelerator.num_processes))
        parts[self.accelerator.process_index] = values
        numbers = self.accelerator.gather(batch.numbers)
        return torch.cat(parts)[numbers >= 0], numbers[numbers >= 0]

    @torch.no_grad()
    def _validate(self, stage: Stage, loader: Loader) -> dict[str, float]:
        stage.eval()
        with self.accelerator.autocast():
            results = [
                [part.cpu() for part in self._gather(stage(batch.x, batch.mask).float(), batch)]
                for batch in loader.in_order(self.recipe.batch_size)
            ]
        outputs, numbers = map(torch.cat, zip(*results, strict=True))
        return self.objective.metrics(outputs, loader.samples.labels[numbers], numbers)

    @torch.no_grad()
    def _cached(self, stage: Stage) -> list[Loader]:
        """Loaders of the frozen backbone's features if those fit in memory, else of the samples themselves."""
        if isinstance(self.loaders[0].samples, Features):
            return self.loaders
        stage.eval()
        with self.accelerator.autocast():
            probe = next(self.loaders[0].in_order(1))
            features, mask = stage.local_features(probe.x, probe.mask)
            if features.nbytes * sum(len(loader.samples) for loader in self.loaders) > 1e9 * self.recipe.cache_gb:
                return self.loaders
            return [self._cache(stage, loader, features, mask) for loader in self.loaders]

    def _cache(self, stage: Stage, loader: Loader, like: Tensor, like_mask: Tensor | None) -> Loader:
        count = len(loader.samples)
        cache = Features(
            torch.empty(count, *like.shape[1:], dtype=like.dtype),
            None if like_mask is None else torch.empty(count, like_mask.shape[1], dtype=torch.bool),
            loader.samples.labels,
        )
        cache.absent = set(range(count))
        size = self.recipe.batch_size
        for batch in self.reporter.track(loader.in_order(size), -(-count // size), "caching features"):
            for target, values in zip(
                (cache.features, cache.masks), stage.local_features(batch.x, batch.mask), strict=True
            ):
                if target is not None and values is not None:
                    values, numbers = self._gather(values, batch)
                    target[numbers.cpu()] = values.cpu()
                    cache.absent -= set(numbers.tolist())
        return Loader(cache, self.accelerator, 0)

    def _save(self, optimizer: torch.optim.Optimizer, epoch: int, step: int) -> None:
        if self.output is not None and self.accelerator.is_main_process:
            weights, scaler = self.model.state_dict(), self.accelerator.scaler
            if not all(tensor.isfinite().all() for tensor in self.model.parameters()):
                raise FloatingPointError("the weights are no longer finite; the last checkpoint is kept")
            state = Checkpoint(epoch, step, weights, optimizer.state_dict()["state"], scaler and scaler.state_dict())
            save_checkpoint(self.output / CHECKPOINT, state, self.settings)
