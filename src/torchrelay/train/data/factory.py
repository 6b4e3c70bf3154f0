"""Chooses the reader for what a script gives `batches`."""

from __future__ import annotations

from typing import Any

from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from torchrelay.train.data.indexed import DatasetReader, SamplerReader
from torchrelay.train.data.reader import BatchReader
from torchrelay.train.data.sharding import StridedSharding
from torchrelay.train.data.streams import LoaderReader, StreamReader
from torchrelay.train.runtime.config import positive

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
    sampler, batch_sampler = options.pop("sampler", None), options.pop("batch_sampler", None)
    if batch_sampler is not None and (sampler is not None or global_batch is not None):
        raise TypeError("a batch_sampler forms the global batches itself: give no sampler or global_batch")
    if sampler is not None and global_batch is None:
        raise TypeError("batches needs a global_batch to go with a sampler")
    if sampler is not None:
        batch_sampler = BatchSampler(sampler, global_batch or 1, drop_last)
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


def only_loads_indexes(loader: Any) -> bool:
    """Return whether a loader does no more than load the lists of indexes that its batch sampler gives."""
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return is_plain and loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


def own_loader_reader(loader: Any) -> BatchReader:
    """Return the reader of a loader that forms this rank's batches itself."""
    if only_loads_indexes(loader):
        return SamplerReader(loader, loader.batch_sampler, None)
    return LoaderReader(_iterable(loader))


def _iterable(data: Any) -> Any:
    if not hasattr(data, "__iter__"):
        raise TypeError(
            f"batches needs a dataset with a length, a stream or a loader, not {type(data).__name__}"
        )
    return data
