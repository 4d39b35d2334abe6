"""An index's rows at one moment, ready for search."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch

from gpuret.decode.rules import Range, Rules
from gpuret.queries import Queries, extract_queries
from gpuret.report.views import RowViews, Shown, WholeViews
from gpuret.runtime.device import Resources
from gpuret.runtime.errors import UsageError
from gpuret.runtime.feature_table import FeatureTable
from gpuret.runtime.tensors import Features
from gpuret.search.engine import Engine
from gpuret.search.scoring import Scorer
from gpuret.sources.objects import Images
from gpuret.store.collection import Collection
from gpuret.store.keys import Keys, picture_names
from gpuret.store.rows import RowTable

JOINED_BELOW_BYTES = 32 << 20  # so few features are quicker to search as one tensor than where they lie
_FREE_RULES = tuple(field.name for field in fields(Rules) if field.name != "gray")


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A collection that no longer changes, and the engine that searches its N rows."""

    collection: Collection
    engine: Engine

    @classmethod
    def of(cls, collection: Collection, resources: Resources, earlier: "Snapshot | None" = None) -> "Snapshot":
        """Calibrate a collection, and bring its features to the device. Rows of `earlier` are not prepared again."""
        collection.calibrate(resources.device)
        features = _at_home(collection.features(), resources)
        if earlier and _calibration(earlier.collection) is _calibration(collection):
            slots, earlier_slots = collection.table.slots, earlier.table.slots
            row_of_slot = np.full(1 + max(slots.max(initial=0), earlier_slots.max(initial=0)), -1)
            row_of_slot[earlier_slots] = np.arange(len(earlier_slots))
            return cls(collection, earlier.engine.updated(features, row_of_slot[slots]))
        return cls(collection, Engine(collection.settings.method.distance, features, resources))

    def of_same_rows(self, collection: Collection) -> "Snapshot":
        """For this collection after it was written, which may have renumbered its slots."""
        return Snapshot(collection, self.engine)

    @property
    def table(self) -> RowTable:
        """The row table."""
        return self.collection.table

    @cached_property
    def keys(self) -> Keys:
        """The N keys, made on demand."""
        return Keys(self.table)

    @cached_property
    def key_list(self) -> list[str]:
        """The N keys as a list."""
        return list(self.keys)

    def picture_list(self) -> list[str]:
        """Each row's key without a tile's corner."""
        return picture_names(self.table, np.arange(len(self.table)))

    @cached_property
    def whole_features(self) -> Features:
        """Each (N, ...), where the engine keeps them."""
        features = self.engine.features
        first = next(iter(features.take(range(0)).values()), None)
        return {} if first is None else features.whole(first.device)

    @cached_property
    def shown(self) -> Shown:
        """The rows' keys and pictures."""
        return Shown(self.keys, RowViews(self.table, self.collection.roots), self.collection.value_ranges())

    def extract(self, images: Images, value_range: Range | None, **how: Any) -> Queries:
        """New pictures in the space of these rows. `how` may be `box`, `workers` and `strict`. Raises ImageError."""
        return extract_queries(images, self.collection, self.engine.resources, value_range, **how)

    def shown_queries(self, queries: Queries) -> Shown:
        """The queries' keys and pictures."""
        return Shown(queries.names, WholeViews(queries.sources, queries.box), queries.ranges)

    def features_of(self, other: "Snapshot") -> FeatureTable:
        """Another index's rows in the space of this one's. Raises UsageError if their methods differ."""
        if difference := self.collection.settings.difference(other.collection.settings, ignoring=_FREE_RULES):
            raise UsageError(f"the indexes cannot be compared: the first has {difference}")
        if not (projection := self.collection.projection):
            return other.engine.features
        statistics, resources = other.collection.stored_rows(), self.engine.resources
        return _at_home(
            FeatureTable(projection.features(statistics, range(len(statistics)), resources.device)), resources
        )

    def queries_from(self, rows: "Snapshot") -> FeatureTable | None:
        """A snapshot's rows as the queries of this one's engine, to which None stands for its own rows."""
        return None if rows is self else self.features_of(rows)

    def scorer_to(self, columns: "Snapshot") -> Scorer:
        """From these rows to those of a snapshot, which may be this one."""
        return self.engine.scorer() if columns is self else self.engine.scorer_to(self.features_of(columns))


def _calibration(collection: Collection) -> Features | None:
    return collection.projection.tensors if collection.projection else None


def _at_home(features: FeatureTable, resources: Resources) -> FeatureTable:
    size = len(features) * features.row_bytes
    home = resources.home(size)
    return (
        FeatureTable.of(features.whole(home)) if home != torch.device("cpu") or size < JOINED_BELOW_BYTES else features
    )
