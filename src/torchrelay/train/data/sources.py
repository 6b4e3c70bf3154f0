"""Chooses the reader for what a script gives `batches`, and keeps what a resume needs of each source."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchrelay.train.data.attributes import (
    Attribute,
    Path,
    changed_attributes,
    read_attributes,
    write_attributes,
)
from torchrelay.train.data.indexed import DatasetReader, SamplerReader, batch_sampler_of
from torchrelay.train.data.reader import BatchReader
from torchrelay.train.data.sharding import StridedSharding
from torchrelay.train.data.streams import LoaderReader, StreamReader
from torchrelay.train.runtime.arguments import positive

_OURS_TO_SET = ("batch_size", "generator", "in_order")


def reader_for(
    data: Any,
    global_batch: int | None,
    sharding: StridedSharding,
    *,
    shuffle: bool | None = None,
    drop_last: bool = False,
    as_table: bool = False,
    **options: Any,
) -> BatchReader:
    """Return the reader of a dataset or a stream, or with no `global_batch` of the script's own loader."""
    for option in _OURS_TO_SET:
        if option in options:
            raise TypeError(f"batches takes no {option}: it orders the samples and shares them out")
    for name, size in (("global_batch", global_batch), ("micro_batch", sharding.micro_batch)):
        if size is not None:
            positive(name, size)
    batch_sampler = batch_sampler_of(options, global_batch, drop_last=drop_last)
    is_indexed = hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)
    if batch_sampler is not None:
        if shuffle or not is_indexed:
            raise TypeError("a sampler needs a dataset with indexes, and orders it itself: leave out shuffle")
        return SamplerReader(DataLoader(data, **options), batch_sampler, sharding)
    if global_batch is None or isinstance(data, DataLoader):
        if isinstance(data, Dataset):
            raise TypeError("batches needs a global_batch for a dataset or a stream")
        if options or shuffle or drop_last or global_batch or sharding.micro_batch:
            raise TypeError(
                "a loader forms its own batches: give batches nothing else, or give it the dataset"
            )
        return own_loader_reader(data)
    if is_indexed and hasattr(data, "__len__"):
        loader, shuffle = DataLoader(data, **options), shuffle is not False
        return DatasetReader(
            loader, sharding, global_batch, shuffle=shuffle, drop_last=drop_last, as_table=as_table
        )
    if shuffle:
        raise TypeError("batches cannot shuffle a stream: have the stream shuffle itself")
    return StreamReader(_iterable(data), sharding, global_batch, drop_last=drop_last, options=options)


def own_loader_reader(loader: Any) -> BatchReader:
    """Return the reader of a loader that forms this rank's batches itself."""
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    if is_plain and loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset):
        return SamplerReader(loader, loader.batch_sampler, None)
    return LoaderReader(_iterable(loader))


def _iterable(data: Any) -> Any:
    if not hasattr(data, "__iter__"):
        raise TypeError(
            f"batches needs a dataset with a length, a stream or a loader, not {type(data).__name__}"
        )
    return data


class SourceHistory:
    """How the attributes of one loop's source have changed from epoch to epoch.

    Whether the next pass finds the source as the last one left it shows only when it begins, since the script
    may reseed it or make a new one. So a checkpoint is exact from inside a pass. One from between passes puts
    back only generators, epoch counters and orders that the script has not been seen to reset.
    """

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self._saved = saved
        self._first: dict[Path, Attribute] | None = None
        self._restored: set[Path] = set()
        self._reset: set[Path] = set(saved["reset"]) if saved else set()
        self._in_pass: dict[Path, Attribute] | None = None
        self._carried: dict[Path, tuple[Attribute, Attribute]] = {}
        """Each as it was first seen, and as the last pass left it."""
        self.is_unsettled = False
        """Whether the last pass changed the source, and the next has yet to show what comes of that."""

    def state_dict(self) -> dict[str, Any]:
        if self._saved:
            return self._saved
        in_pass = (
            None if self._in_pass is None else {path: tuple(each) for path, each in self._in_pass.items()}
        )
        carried = {path: (tuple(first), tuple(last)) for path, (first, last) in self._carried.items()}
        return {"in_pass": in_pass, "carried": carried, "reset": list(self._reset)}

    @contextmanager
    def one_pass(self, source: object) -> Iterator[None]:
        start = read_attributes(source)
        first = self._first = self._first or start
        self._reset |= {path for path, (_, last) in self._carried.items() if not last.equals(start.get(path))}
        if self._saved:
            restored = self._to_restore(self._saved, start)
            write_attributes(source, restored)
            start, self._restored, self._saved = read_attributes(source), set(restored), None
        always = {path for path, each in start.items() if each.kind == "generator" or path in self._restored}
        self._in_pass = {**changed_attributes(first, start), **{path: start[path] for path in always}}
        self.is_unsettled = False
        try:
            yield
        finally:
            changed = changed_attributes(start, read_attributes(source))
            self._in_pass, self.is_unsettled = None, bool(changed)
            self._carried = {
                path: (first[path], last)
                for path, last in changed.items()
                if path in first and path in start and _outlasts_a_pass(start[path], last)
            }

    def _to_restore(self, saved: dict[str, Any], now: dict[Path, Attribute]) -> dict[Path, Attribute]:
        if saved["in_pass"] is not None:
            return {path: Attribute(*each) for path, each in saved["in_pass"].items()}
        return {
            path: Attribute(*last)
            for path, (first, last) in saved["carried"].items()
            if path not in self._reset and Attribute(*first).equals(now.get(path))
        }


def _outlasts_a_pass(start: Attribute, end: Attribute) -> bool:
    """Return whether the change is of a generator, an epoch counter or an order, and not of a position."""
    if type(start.value) is int and type(end.value) is int:
        return end.value == start.value + 1
    is_sized = all(hasattr(each.value, "__len__") and getattr(each.value, "ndim", 1) for each in (start, end))
    return end.kind == "generator" or (is_sized and len(start.value) == len(end.value))
