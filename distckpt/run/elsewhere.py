"""What a manifest tells someone who sees only its directory or its root about the rest of the run."""

import math

from msgspec.structs import replace

from distckpt.format.manifest import BestElsewhere, Manifest, OnDisks, printable
from distckpt.run.history import History, Timeline
from distckpt.run.retention import Retention


def with_other_places(manifest: Manifest, history: History, retention: Retention) -> Manifest:
    mirror = history.mirror
    if history.root.spans_disks:
        url = printable(mirror.catalog.storage.url()) if mirror else None
        manifest = replace(manifest, format_version=2, on_disks=OnDisks(manifest.format_version, url))
    return replace(manifest, best_elsewhere=_best_in_the_mirror(manifest, history, retention))


def _best_in_the_mirror(manifest: Manifest, history: History, retention: Retention) -> BestElsewhere | None:
    if history.mirror is None or retention.metric is None:
        return None
    if (timeline := history.timeline()).lineage != manifest.superseded:
        timeline = Timeline(timeline.entries, manifest.superseded)
    for best in timeline.best(retention, 1):
        lasts = best.step != manifest.step and (retention.keep_best or not retention.mortal([best]))
        if best.storage is not history.root and lasts and math.isfinite(best.metrics[retention.metric]):
            return BestElsewhere(best.save_id, best.step, best.metrics[retention.metric], printable(best.url))
    return None
