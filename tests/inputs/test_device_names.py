"""A name that only looks like a preset's is not taken for it, in detection or in a run table."""

from pathlib import Path

import pytest

from raysearch.commands.predict import predict
from raysearch.inputs.measured import learned_from, read_measured
from raysearch.job.presets import PRESETS, memory_named_in, preset_for
from raysearch.journal.records import Setup

CASES = Path(__file__).parents[1] / "cases"
HEADER = (
    "run_id,device,world_size,num_layers,hidden_size,num_attention_heads,vocab_size,seq_length,"
    "global_batch_size,micro_batch_size,status,step_time_s"
)


def table(folder, *devices):
    rows = [f"{device},{device},8,4,1024,16,32000,1024,16,1,ok,0.5" for device in devices]
    (folder / "runs.csv").write_text("\n".join([HEADER, *rows]))
    return folder / "runs.csv"


@pytest.mark.parametrize(
    ("kind", "name", "preset", "exact"),
    [
        ("npu", "Ascend910B2C", "ascend-910b2c", True),
        ("npu", "Atlas 800T A2", "ascend-910b", True),
        ("npu", "Atlas 900 A3 SuperPoD", "ascend-910c", True),
        ("npu", "Ascend910_9392", "ascend-910-9392", True),
        ("npu", "Ascend310P3", "ascend-910b", False),
        ("npu", "Ascend910A", "ascend-910b", False),
        ("npu", "Ascend910ProB", "ascend-910b", False),
        ("npu", "Ascend910_9599", "ascend-950", False),
        ("npu", "Ascend950PR", "ascend-950", False),
        ("npu", "Ascend950DT", "ascend-950", True),
        ("npu", "Ascend", "ascend-910b", False),
        ("cuda", "NVIDIA A100-SXM4-80GB", "a100", True),
        ("cuda", "NVIDIA H200", "h200", True),
        ("cuda", "NVIDIA GH200 480GB", "gh200", True),
        ("cuda", "NVIDIA A800-SXM4-80GB", "a800", True),
        ("cuda", "NVIDIA H800", "h800", True),
        ("cuda", "NVIDIA H20-3e", "h20", True),
        ("cuda", "NVIDIA H100 PCIe", "h100", False),
        ("cuda", "NVIDIA GB200", "gb200", True),
        ("cuda", "NVIDIA GB300", "gb300", True),
        ("cuda", "NVIDIA B300 SXM6 AC", "b300", True),
        ("cuda", "NVIDIA RTX A1000", "a100", False),
    ],
)
def test_only_the_very_chip_is_an_exact_preset(kind, name, preset, exact):
    assert preset_for(kind, name) == (PRESETS[preset], exact)


@pytest.mark.parametrize(
    ("preset", "detected", "teaching"),
    [
        ("ascend-910b", None, ["Ascend 910B", "Ascend"]),
        ("ascend-910b", "Ascend910A", ["Ascend 910B", "Ascend 910A", "Ascend"]),
        ("ascend-910c", None, []),
        ("b200", None, ["B200"]),
        ("gb200", None, ["GB200"]),
        ("a100", None, ["8xA100"]),
        ("h100", None, []),
        ("h800", None, ["H800"]),
    ],
)
def test_a_row_teaches_only_its_own_generation(tmp_path, preset, detected, teaching):
    ascends = ("Ascend 910B", "Ascend 910A", "Ascend 310P", "Ascend 950", "Ascend")
    gpus = ("B200", "GB200", "GH200", "8xA100", "A1000", "A800", "H800", "H20", "Tesla V100", "L40S")
    path, hardware = table(tmp_path, *ascends, *gpus), PRESETS[preset]
    setup = detected and Setup(device=hardware.device, device_name=detected, software="", busy_devices=8)
    learned = learned_from(read_measured([path]), hardware, setup=setup)
    assert [each.setup.device_name for each in learned.measurements] == teaching


def test_a_journal_teaches_the_preset_that_stood_in_for_its_chip(tmp_path):
    own = PRESETS["ascend-910b"].replace(name="ours")
    journal = learned_from(read_measured([table(tmp_path, "Ascend910A")]), own).measurements
    assert len(learned_from({tmp_path: journal}, PRESETS["ascend-910b"]).measurements) == 1
    assert not learned_from({tmp_path: journal}, PRESETS["ascend-910c"]).measurements


def test_predict_says_when_a_preset_stands_in_and_refuses_another_generation(tmp_path):
    found = predict(table(tmp_path, "B200", "H100 PCIe", "Ascend 310P", "A1000"))
    assert ["refused" in row for row in found.rows] == [False, False, True, True]
    assert [note for note in found.notes if "no preset" in note] == [
        "there is no preset for H100 PCIe, so its rows assume h100"
    ]


@pytest.mark.parametrize(
    ("memory_gib", "names"),
    [
        (39.4, ["NVIDIA A100-SXM4-40GB", "a100_40g", "A800 40 GB", "A100-40", "DGX A100 320GB"]),
        (19.7, ["A100-SXM4-40GB MIG 3g.20gb"]),
        (29.49, ["Ascend910B4", "Ascend 910B 32GB"]),
        (139.8, ["NVIDIA H20-3e", "NVIDIA GH200 144G HBM3e"]),
        (93.1, ["NVIDIA H100 NVL"]),
        (31.52, ["Tesla V100-SXM2-32GB"]),
        (None, ["H100 80GB HBM3", "GH200 480GB", "H200 141GB", "B200 192GB", "A100 200Gb IB", "A100 8 GPUs"]),
        (None, ["Ascend910B4-1", "910B 64G", "DGX A100 640GB", "H20 96GB", "ours", "A100 0GB"]),
    ],
)
def test_a_name_gives_the_memory_where_that_is_not_the_presets(memory_gib, names):
    assert {name: memory_named_in(name) for name in names} == dict.fromkeys(names, memory_gib)


def test_a_row_is_judged_by_its_own_devices_memory():
    for name, fits in (
        ("device-size-in-name", False),
        ("grace-hopper-name", False),
        ("export-part-name", True),
    ):
        assert predict(CASES / f"{name}.csv").rows[0]["fits"] is fits
    for preset in ("a100", "h100"):
        assert not learned_from(
            read_measured([CASES / "rows-of-another-device.csv"]), PRESETS[preset]
        ).measurements
