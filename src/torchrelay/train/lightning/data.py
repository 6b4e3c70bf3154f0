"""`TrainingData`: what Lightning's fetcher reads the training's batches from, and the place in them."""

from __future__ import annotations

import copy
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Sized

from torch.utils.data import BatchSampler, DistributedSampler

from torchrelay.train.data.attributes import has_state
from torchrelay.train.data.indexed import SamplerReader
from torchrelay.train.data.reader import not_reproducible
from torchrelay.train.data.sharding import StridedSharding
from torchrelay.train.errors import FolderRefused
from torchrelay.train.lightning.internals import pl
from torchrelay.train.lightning.loaders import (
    BatchLayout,
    GlobalBatchSampler,
    LoaderPosition,
    ResumableLoader,
    is_indexed,
    is_standard_shard,
    layout_to_use,
    own_reader,
)
from torchrelay.train.runtime.config import is_elastic
from torchrelay.train.runtime.patching import Patches, replaced
from torchrelay.train.runtime.reporting import say_on_rank0
from torchrelay.train.runtime.rng import RandomState, all_seeds, derive_seed, draw_seeds

_FIXED_SIZE = "only a single DataLoader over a dataset with indexes, sharded by Lightning, can be resized"
_BATCHES_TO_A_SNAPSHOT = 2
"""A reader first takes a loader's `state_dict` before the second batch of a pass."""


class TrainingData:
    """Resumable training data.

    `saved` is a checkpoint's `state_dict`, and `saved_ranks` the size that it was saved at, if that differs.
    """

    def __init__(
        self,
        trainer: Any,
        seed: int,
        saved: dict[str, Any] | None,
        *,
        saved_ranks: int | None,
        is_new_run: bool,
    ) -> None:
        self._trainer, self._loop, self._seed = trainer, trainer.fit_loop, seed
        self._saved, self._saved_ranks, self._is_new_run = saved, saved_ranks, is_new_run
        self._random = RandomState(trainer.strategy.root_device)
        sharding = trainer.distributed_sampler_kwargs or {}
        self.rank, self._ranks = sharding.get("rank", 0), sharding.get("num_replicas", 1)
        self._accumulation = trainer.accumulate_grad_batches
        self._loaders: list[ResumableLoader] = []
        self._combined: Any = None
        self._batches: GlobalBatchSampler | None = None
        self._idle_sampler: Any = None
        """A sampler that decides the order, but that Lightning does not know of."""
        self._state: dict[str, Any] = dict(saved or {})
        self._overrides = Patches()

    @property
    def weight(self) -> float:
        """What the loss of this rank's batch counts for, where the ranks' shares are unequal."""
        return self._loaders[0].weight if self._batches else 1.0

    @property
    def samples_at_a_time(self) -> int:
        """The samples in one batch of all ranks together, or 0 if that is unknown."""
        return self._batches.layout.batch if self._batches else 0

    @property
    def is_in_use(self) -> bool:
        return getattr(self._loop._data_fetcher, "_combined_loader", None) is self

    def is_settled(self, done: int) -> bool:
        """Return False while a loader may have carried state into this epoch that no snapshot has yet."""
        is_early = done < _BATCHES_TO_A_SNAPSHOT < self._trainer.num_training_batches
        carries_state = self._trainer.current_epoch and any(has_state(each.loader) for each in self._loaders)
        return not (is_early and carries_state)

    def state_dict(self, *, in_epoch: bool) -> dict[str, Any]:
        has_read_ahead = getattr(self._loop._data_fetcher, "batches", None)
        places = self._before_fetch if has_read_ahead else [each.place for each in self._loaders]
        state = {**self._state, "places": [tuple(each) for each in places] if in_epoch else None}
        after = [] if in_epoch else [each.state_after_epoch() for each in self._loaders]
        return {**state, "samples_at_a_time": self.samples_at_a_time, "after_epoch": after}

    def setup(self, setup_data: Callable[[], None]) -> None:
        """Run Lightning's `setup_data`, and if that builds loaders, put this between them and its fetcher."""
        loop, originals, built = self._loop, {}, self._state.get("built")
        if not (self._combined is None and self._saved and self._saved["places"]):
            built = None

        def prepare(method: Callable[..., Any], loader: Any, **options: Any) -> Any:
            prepared = method(loader, **options)
            originals[id(prepared)] = loader
            return prepared

        with Patches() as patches:
            if built:
                patches.enter_context(self._as_when_built(*built))
            built = (self._trainer.current_epoch, self._random.state_dict())

            def take_over() -> None:
                self._state["built"] = built
                self._take_over(loop._combined_loader, originals)
                patches.set(loop._combined_loader, _flattened=self._loaders)
                patches.callback(lambda: loop._data_fetcher and loop._data_fetcher.setup(self))

            patches.wrap(self._trainer._data_connector, _prepare_dataloader=prepare)
            patches.set(loop, _load_combined_loader_states=take_over)
            setup_data()

    def begin_epoch(self, done: int | None = None, samples_at_a_time: int = 0) -> int:
        """Start reading, and return how many batches are done. Give `done` to resume inside the epoch.

        `samples_at_a_time` is for a checkpoint that holds no more of the data than that.
        """
        epoch, state = self._trainer.current_epoch, self._state
        places = [LoaderPosition()] * len(self._loaders)
        after = state.pop("after_epoch", [])
        for loader, saved in zip(self._loaders, after) if self._batches or not self._saved_ranks else ():
            loader.load_state_after_epoch(saved)
        if done is None or not self._saved:
            state.update(seeds=draw_seeds(), samples_done=0)
        if done is not None:
            places = self._saved_places() if self._saved else self._counted_places(done)
            before = self._saved["samples_at_a_time"] if self._saved else samples_at_a_time
            if self._batches and before not in (0, self.samples_at_a_time):
                state["samples_done"] = min(done * before, self._batches.samples - 1)
                done = state["samples_done"] // self.samples_at_a_time
                places = [LoaderPosition(0, done, None, places[0].history)]
        seeds = state["seeds"]
        if self._batches:
            self._batches.done, seeds = state["samples_done"], all_seeds(derive_seed(self._seed, epoch))
        if hasattr(self._idle_sampler, "set_epoch"):
            self._idle_sampler.set_epoch(epoch)
        for number, (loader, place) in enumerate(zip(self._loaders, places)):
            loader.begin_epoch({name: derive_seed(seed, number) for name, seed in seeds.items()}, place)
        fetcher = self._loop._data_fetcher
        iter(fetcher)
        fetcher.fetched += done or 0
        self._combined._iterator._idx = fetcher.fetched
        return done or 0

    def end_epoch(self) -> None:
        for loader in self._loaders:
            loader.close()

    def close(self) -> None:
        self.end_epoch()
        self._overrides.close()
        self._loaders, self._combined = [], None

    def __len__(self) -> int:
        return len(self._combined)

    def __iter__(self) -> TrainingData:
        iter(self._combined)
        self._combined._iterator._consumed = [each.place.cycle > 0 for each in self._loaders]
        return self

    def __next__(self) -> Any:
        self._before_fetch = [each.place for each in self._loaders]
        return next(self._combined)

    def reset(self) -> None:
        self.end_epoch()

    @contextmanager
    def _as_when_built(self, epoch: int, random: dict[str, Any]) -> Iterator[None]:
        """Restore the epoch and random state in which `train_dataloader` ran, since it may depend on both."""
        progress, now = self._loop.epoch_progress.current, self._random.state_dict()
        self._random.load_state_dict(random)
        with replaced(progress, completed=epoch, processed=epoch):
            yield
        self._random.load_state_dict(now)

    def _take_over(self, combined: Any, originals: dict[int, Any]) -> None:
        self.close()
        loaders = list(combined.flattened)
        first, original = loaders[0], originals.get(id(loaders[0]), loaders[0])
        self._batches = self._global_batches(first, original) if len(loaders) == 1 else None
        if self._batches is None:
            if is_elastic():
                raise FolderRefused(
                    f"{_FIXED_SIZE}, and this job is elastic: give it a fixed number of workers"
                )
            self._loaders = [
                ResumableLoader(each, own_reader(each, self.rank), self.rank, source=each, sized=each)
                for each in loaders
            ]
        else:
            reader = SamplerReader(first, self._batches, StridedSharding(self.rank, self._ranks))
            source = {"dataset": first.dataset, "sampler": original.batch_sampler.sampler}
            self._loaders = [ResumableLoader(first, reader, self.rank, source=source, sized=self._batches)]
            stage, limit = pl.trainer.states.RunningStage.TRAINING, self._trainer.limit_train_batches
            parse = pl.trainer.connectors.data_connector._parse_num_batches
            combined.limits = [parse(stage, len(self._batches), limit)]
        self._combined = copy.copy(combined)
        self._combined._flattened = self._loaders
        iter(self)

    def _global_batches(self, loader: Any, original: Any) -> GlobalBatchSampler | None:
        """Return the sampler of global batches, or None for a loader that shards its data in its own way."""
        trainer, state, connector = self._trainer, self._state, self._trainer._accelerator_connector
        if not is_indexed(loader) or type(loader.batch_sampler) is not BatchSampler:
            return None
        sampler = loader.batch_sampler.sampler
        is_sharded = isinstance(sampler, DistributedSampler)
        is_whole = connector.use_distributed_sampler and not connector.is_distributed and not is_sharded
        if not (
            is_standard_shard(sampler, self.rank, self._ranks) or (is_whole and isinstance(sampler, Sized))
        ):
            return None

        layout = given = BatchLayout(self._ranks, loader.batch_sampler.batch_size, self._accumulation)
        if "layout" in state:
            kept, before = BatchLayout(*state["layout"]), BatchLayout(*state["given"])
            layout = layout_to_use(kept, before, given, is_new_run=self._is_new_run)
        state.update(layout=tuple(layout), given=tuple(given))
        if layout.step != given.step:
            say_on_rank0(
                f"keeping the global batch at {layout.step}, where the script now gives {given.step}"
            )
        if layout.accumulation != given.accumulation:
            self._overrides.set(trainer, accumulate_grad_batches=layout.accumulation)

        # Lightning orders the data in another way on a single device, so keep to the way that came first.
        self._idle_sampler = None
        if state.setdefault("is_sharded", is_sharded) and not is_sharded:
            shard = pl.trainer.connectors.data_connector._get_distributed_sampler
            sampler = self._idle_sampler = shard(
                loader, True, trainer.overfit_batches, num_replicas=1, rank=0
            )
        elif is_sharded and not state["is_sharded"]:
            sampler = self._idle_sampler = original.batch_sampler.sampler
        return GlobalBatchSampler(sampler, layout, drop_last=loader.batch_sampler.drop_last)

    def _saved_places(self) -> list[LoaderPosition]:
        assert self._saved
        if self._saved_ranks and not self._batches:
            raise FolderRefused(
                f"{_FIXED_SIZE}: run it with {self._saved_ranks} ranks, or use --fresh to start anew"
            )
        if len(self._saved["places"]) != len(self._loaders):
            raise not_reproducible(f"it had {len(self._saved['places'])} loaders")
        if bool(self._saved["samples_at_a_time"]) != bool(self._batches):
            raise not_reproducible("its loader is of another kind")
        return [LoaderPosition(*each) for each in self._saved["places"]]

    def _counted_places(self, done: int) -> list[LoaderPosition]:
        """Return the places for a checkpoint that has only Lightning's count, and its loaders' own state."""
        self._loop._combined_loader._load_state_dicts(self._loop._combined_loader_states_to_load)
        places = []
        for each in self._loaders:
            length = pl.utilities.data.sized_len(each)
            cycles = length and self._combined._mode == "max_size_cycle" and len(self._loaders) > 1
            counted = LoaderPosition(*divmod(done, length)) if cycles else LoaderPosition(0, done)
            places.append(LoaderPosition() if has_state(each.loader) else counted)
        return places
