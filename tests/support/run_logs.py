"""Run logs written by hand from docs/run-log.md, and other programs' readers of our output."""

import csv
import html
import json
import re
import struct
from collections import defaultdict
from datetime import datetime, timezone
from pathlib import Path

from prometheus_client.openmetrics.parser import text_string_to_metric_families

from otel_train.cli import main

START = 1_790_000_000
NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline", "WANDB_SILENT": "true"}


def row(kind, at, /, **values):
    moment = datetime.fromtimestamp(START + at, timezone.utc)
    return {"type": kind, "created_at": moment.isoformat().replace("+00:00", "Z"), **values}


def part(steps, loss, *, at=0, rank=0, size=1, run_id="toy", config=None, end="finished"):
    """A process that starts up for 10 s, and then ends a step of 100 tokens each second."""
    labels = {"run_id": run_id, "host": "h", "rank": str(rank), "dp_rank": str(rank)}
    info = {"world_size": str(size)}
    rows = [row("run", at, format=1, labels=labels, info=info, config=config or {}, tags=[])]
    for index, step in enumerate(steps):
        phases = {"data": 0.25, "forward": 0.25, "backward": 0.5} if index else {"startup": 10}
        values = {"loss": loss(step), "tokens": 100, "step_seconds": 1 if index else None}
        rows.append(row("step", at + 10 + index, global_step=step, phase_seconds=phases, **values))
    return rows + [row("end", at + 9 + len(steps), state=end)] * bool(end)


def text_of(rows):
    return "".join(json.dumps(r) + "\n" for r in rows)


def write(folder, *ranks):
    folder.mkdir(parents=True, exist_ok=True)
    for rank, rows in enumerate(ranks):
        (folder / f"rank-{rank}.jsonl").write_text(text_of(rows))
    return folder


def strict_rows(path):
    def refuse(word):
        raise AssertionError(f"{word} is no JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def as_csv(folder, scratch):
    assert main(["export", str(folder), "--to=csv", f"-o{scratch / 'out.csv'}"]) == 0
    with (scratch / "out.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def as_report(folder):
    """The page's text, and its charts by title."""
    assert main(["report", str(folder)]) == 0
    page = (folder / "report.html").read_text(encoding="utf-8")
    charts = json.loads(re.search(r'id="charts">(.*?)</script>', page)[1])
    body = page.partition("<body>")[2].partition("<script>")[0]
    return words_of(body), {chart["title"]: chart for chart in charts}


def words_of(markup):
    inline = re.sub(r"</?(span|code|b)\b[^>]*>", "", markup)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", inline)).split())


def backfilled(folder, scratch):
    """Each metric's samples, as (rank, seconds since START, value)."""
    assert main(["export", str(folder), "--to=openmetrics", f"-o{scratch / 'out.om'}"]) == 0
    samples = defaultdict(list)
    for family in text_string_to_metric_families((scratch / "out.om").read_text()):
        for s in family.samples:
            samples[s.name].append((s.labels.get("rank"), float(s.timestamp) - START, s.value))
    return samples


def column(rows, name):
    return {int(row["global_step"]): float(row[name]) for row in rows if row[name]}


def tensorboard_scalars(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload().Scalars(tag)
    return [(event.step, event.value) for event in events]


def wandb_records(folder):
    """Of the offline runs under `folder`, oldest first. W&B's files are in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    records = []
    for path in sorted(Path(folder).rglob("*.wandb"), key=lambda path: path.stat().st_mtime):
        data, offset, pieces = path.read_bytes(), 7, b""
        while offset + 7 <= len(data):
            if (room := -offset % 32768) and room < 7:
                offset += room
                continue
            _, size, kind = struct.unpack_from("<IHB", data, offset)
            pieces += data[offset + 7 : offset + 7 + size]
            offset += 7 + size
            if kind in (1, 4) and offset <= len(data):
                records.append(Record.FromString(pieces))
                pieces = b""
    return records


def _items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_history(folder):
    return [_items(r.history.item) for r in wandb_records(folder) if r.HasField("history")]


def wandb_config_and_tags(folder):
    config, tags = {}, set()
    for record in wandb_records(folder):
        config |= _items(record.run.config.update) | _items(record.config.update)
        tags |= set(record.run.tags)
    return config, tags


def last_settings(folder):
    return [row for row in strict_rows(folder / "rank-0.jsonl") if row["type"] == "settings"][-1]
