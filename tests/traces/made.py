"""Small profiles in Ascend's and Kineto's formats, made event by event. Times are in microseconds."""

import json

EPOCH_US = 1_760_000_000_000_000


class Ascend:
    """A trace_view.json, whose timestamps are strings too long for a float."""

    def __init__(self):
        self.events = []

    def _span(self, name, start, length, **more):
        self.events.append({"ph": "X", "name": name, "ts": self.ts(start), "dur": length, "tid": 1, **more})
        return self

    @staticmethod
    def ts(time):
        return f"{EPOCH_US + int(time)}.{round(time % 1 * 1000):03d}"

    def operator(self, name, start, length, **args):
        return self._span(name, start, length, cat="cpu_op", args=args)

    def call(self, name, start, length):
        return self._span(f"AscendCL@{name}", start, length)

    def collection(self, start, length):
        return self._span("GC", start, length, cat="GC")

    def kernel(self, start, length, name="aclnnAdd", core="AI_CORE", launch=None):
        if launch is not None:
            flow = {"cat": "async_npu", "name": "torch_to_npu", "id": len(self.events), "tid": 1}
            self.events += [
                flow | {"ph": "s", "ts": self.ts(launch)},
                flow | {"ph": "f", "ts": self.ts(start)},
            ]
        return self._span(name, start, length, args={"Task Type": core})

    def collective(self, start, length):
        return self._span(
            f"hcom_allReduce__1_{len(self.events)}_1", start, length, args={"count": 8, "data_type": "FP32"}
        )

    def frequency(self, start, mhz):
        self.events.append({"ph": "C", "name": "AI Core Freq", "ts": self.ts(start), "args": {"MHz": mhz}})
        return self

    def write(self, folder, rank=0, stage=None, links=None):
        out = folder / f"host_{rank}_ascend_pt" / "ASCEND_PROFILER_OUTPUT"
        out.mkdir(parents=True)
        (out / "trace_view.json").write_text(json.dumps(self.events))
        (out.parent / f"profiler_info_{rank}.json").write_text(json.dumps({"rank_id": rank}))
        if stage is not None:
            groups = {"group_name_1": {"group_name": "pp", "group_rank": stage, "global_ranks": [0, 1]}}
            (out.parent / "profiler_metadata.json").write_text(json.dumps({"parallel_group_info": groups}))
        if links:
            link = {"Transport Type": "HCCS", "Transit Size(MB)": 100}
            ends = {f"0-{peer}": link | {"Transit Time(ms)": ms} for peer, ms in enumerate(links, 1)}
            (out / "communication_matrix.json").write_text(
                json.dumps({"step1": {"collective": {"allreduce-total@1": ends}}})
            )
        return out


def steady(kernels=100, length=1000):
    """A device that is never idle."""
    made = Ascend().operator("ProfilerStep#1", 0, kernels * length)
    for number in range(kernels):
        made.kernel(number * length, length, launch=number)
    return made
