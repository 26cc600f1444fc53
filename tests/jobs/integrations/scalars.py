"""Reports the series that a logger has stored under `out`."""

import json
import struct
import sys
from collections import defaultdict
from pathlib import Path

from kit import report


def tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (directory,) = {path.parent for path in Path("out").rglob("events.out.tfevents.*")}
    events = EventAccumulator(str(directory)).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [[it.step, it.value] for it in events.Scalars(tag)] for tag in tags}


def mlflow():
    from mlflow import MlflowClient

    client = MlflowClient()
    (run,) = client.search_runs([it.experiment_id for it in client.search_experiments()])
    history = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    return {key: [[it.step, it.value] for it in points] for key, points in history.items()}


def log_records(data):
    """W&B's file is a LevelDB log behind a header of 7 bytes. A record may span 32 KiB blocks."""
    record = b""
    for start in range(0, len(data), 1 << 15):
        block = data[start or 7 : start + (1 << 15)]
        while len(block) >= 7:
            length, kind = struct.unpack_from("<HB", block, 4)
            record, block = record + block[7 : 7 + length], block[7 + length :]
            if kind in (1, 4):
                yield record
                record = b""


def wandb():
    from wandb.proto.wandb_internal_pb2 import Record

    series = defaultdict(list)
    (path,) = {it.resolve() for it in Path("out").rglob("*.wandb")}
    for data in log_records(path.read_bytes()):
        items = Record.FromString(data).history.item
        row = {it.key or it.nested_key[0]: json.loads(it.value_json) for it in items}
        for key, value in row.items():
            series[key].append(
                [row.get("train/global_step", row.get("trainer/global_step")), value]
            )
    return series


report(series=globals()[sys.argv[1]]())
