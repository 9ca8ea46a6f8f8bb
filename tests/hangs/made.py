"""Made-up evidence: RAS reports in both forms, and flight-recorder dumps."""

import itertools
import json
import pickle

OPERATIONS = ("Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce")
PHRASES = {
    1: "Unhandled CUDA error",
    2: "System error",
    3: "Internal error",
    4: "Invalid argument",
    5: "Invalid usage",
    6: "Remote process error",
}
_seconds = itertools.count()


class Job:
    """`places` has each job rank's host, pid and GPU. All else is given by job rank too."""

    def __init__(self, places, version="2.32.3"):
        self.places, self.version, self.communicators = places, version, []

    @classmethod
    def of(cls, ranks, per_node=4, **options):
        return cls([(f"10.0.{rank // per_node}.1", 1000 + rank, rank % per_node) for rank in range(ranks)], **options)

    def communicator(self, members, *, counts=None, usual=7, errors=None, init=None, flags=None, missing=(), left=()):
        """Ranks have launched `usual` AllReduces, except as `counts` says."""
        answered, absent = [], []
        for number, rank in enumerate(members):
            host, pid, gpu = self.places[rank]
            entry = {"rank": number, "host": host, "pid": pid, "cuda_dev": 0, "nvml_dev": gpu}
            if rank in missing or rank in left:
                absent.append({**entry, "status": {"unresponsive": rank in missing, "considered_dead": False}})
                continue
            status = {"init_state": (init or {}).get(rank, 0), "async_error": (errors or {}).get(rank, 0)}
            status |= {
                flag: flag == (flags or {}).get(rank) for flag in ("finalize_called", "destroy_flag", "abort_flag")
            }
            launched = {**dict.fromkeys(OPERATIONS, 0), "AllReduce": usual, **(counts or {}).get(rank, {})}
            answered.append({**entry, "status": status, "collective_counts": launched})
        names = {"hash": hex(0xA00 + len(self.communicators)), "secondary_hash": "0x1:0x2"}
        self.communicators.append({**names, "size": len(members), "ranks": answered, "missing_ranks": absent})
        return self

    def json(self):
        """Each call is of a later moment."""
        minutes, seconds = divmod(next(_seconds), 60)
        time = f"2030-01-01 {minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
        return json.dumps({"nccl_version": self.version, "timestamp": time, "communicators": self.communicators})

    def text(self, *, verbose=True):
        """Errors and counts only, with NCCL's rules for what is named and what is left out."""
        kinds = {}
        for each in self.communicators:
            hosts = [rank["host"] for rank in each["ranks"]]
            blocks = {"ERROR": _errors(each, verbose), "MISMATCH": _counts(each, verbose)}
            label = ",".join(name for name, lines in blocks.items() if lines) or "OK"
            kinds.setdefault((len(set(hosts)), each["size"], label), []).append((each, blocks, hosts))
        table, sections = [], {"ERROR": [], "MISMATCH": []}
        for number, ((nodes, size, label), alike) in enumerate(kinds.items()):
            most = max(hosts.count(host) for _, _, hosts in alike for host in hosts)
            gpus = len({rank["pid"] for each, _, _ in alike for rank in each["ranks"]})
            table.append(f"    {number}  {len(alike)}  {nodes}  {most}  {size}  {gpus}  RUNNING  {label}")
            for index, (each, blocks, _) in enumerate(alike):
                for name, lines in blocks.items():
                    head = f"#{number}-{index} ({int(each['hash'], 16):016x}) {name}"
                    sections[name] += [head, *(f"  {line}" for line in lines), ""] if lines else []
        lines = [f"NCCL version {self.version} compiled with CUDA 13.0", "", "Job summary", "(total)  (total)"]
        lines += [f"  1  {len(self.places)}", "", "Communicators... (0.001s)", *table, ""]
        lines += ["Errors", "======", "", *sections["ERROR"], "Warnings", "========", "", *sections["MISMATCH"]]
        return "\n".join(lines) + "\n"


def _group(ranks, one, many, is_named):
    places = [
        f"GPU 0 (NVML {rank['nvml_dev']}) managed by process {rank['pid']} on node {rank['host']}" for rank in ranks
    ]
    if len(ranks) == 1:
        return [f"Rank {ranks[0]['rank']} {one} -- {places[0]}"]
    members = [f"Rank {rank['rank']} -- {place}" for rank, place in zip(ranks, places, strict=True)]
    return [f"{len(ranks)} ranks {many}", *(members if is_named else ())]


def _errors(communicator, verbose):
    lines = []
    for field, title in (("init_state", "Initialization"), ("async_error", "Asynchronous")):
        failed = [rank for rank in communicator["ranks"] if rank["status"][field] not in (0, 7)]
        if failed:
            lines.append(f"{title} errors on {len(failed)} ranks" if failed[1:] else f"{title} error on 1 rank")
        for code, phrase in PHRASES.items():
            if ranks := [rank for rank in failed if rank["status"][field] == code]:
                lines += _group(ranks, f"reported {phrase}", f"reported {phrase}", verbose or len(ranks) <= 10)
    return lines


def _counts(communicator, verbose):
    lines, size = [], communicator["size"]
    for operation in OPERATIONS:
        groups = {}
        for rank in communicator["ranks"]:
            groups.setdefault(rank["collective_counts"][operation], []).append(rank)
        if len(groups) > 1:
            lines.append(f"Communicator ranks have different {operation} operation counts")
            for count, ranks in sorted(groups.items(), key=lambda entry: (-len(entry[1]), -entry[0])):
                said = f"launched up to operation {count}" if count else "not launched any operations"
                is_named = 2 * len(ranks) < size if verbose else len(ranks) <= min(10, size / 4)
                lines += _group(ranks, f"has {said}", f"have {said}", is_named)
    return lines


def call(group, sequence, operation="all_reduce", *, done=True, size=8, dtype="Float", backend="nccl"):
    is_p2p = operation.startswith(("send", "recv"))
    return {
        "pg_id": int(group),
        "process_group": (str(group), "undefined"),
        "collective_seq_id": sequence,
        "is_p2p": is_p2p,
        "profiling_name": f"{backend}:{operation}",
        "input_sizes": [[size]],
        "input_dtypes": [dtype],
        "state": "completed" if done and backend == "nccl" else "scheduled",
        "retired": done,
        "timeout_ms": 600_000,
    }


def write_dumps(folder, calls, groups, *, as_json=False, time=10**18):
    """`calls` has each rank's entries, and `groups` the members of each group."""
    folder.mkdir(exist_ok=True)
    for rank, entries in calls.items():
        config = {str(name): {"ranks": str(list(ranks))} for name, ranks in groups.items() if rank in ranks}
        entries = [{**entry, "record_id": number, "time_created_ns": time} for number, entry in enumerate(entries)]
        dump = {"version": "2.10", "pg_config": config, "entries": entries}
        (folder / f"trace_{rank}").write_bytes(json.dumps(dump).encode() if as_json else pickle.dumps(dump, 2))
    return folder


def saved(folder, *texts):
    """Write each text to a file of its own, and return the files."""
    paths = [folder / f"part{len(list(folder.iterdir()))}-{number}" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    return paths


def answer(diagnosis):
    return diagnosis.verdict, [each.rank for each in diagnosis.culprits], diagnosis.unnamed
