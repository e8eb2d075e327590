"""A table of past runs, one in each row. docs/run-tables.md lists the columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from raysearch.errors import InputError
from raysearch.frameworks.recorded_layout import Ends, recorded_layout
from raysearch.inputs.run_columns import IN_OTHER_UNITS, SYNONYMS
from raysearch.inputs.run_features import framework_of, with_features
from raysearch.inputs.run_notes import settings_in
from raysearch.inputs.sheet import CellError, Row, read_sheet
from raysearch.job import Experts, FrameworkOptions, Hardware, LatentAttention, Layout, Model, Workload
from raysearch.job.dimension import Dimension
from raysearch.job.framework_options import NpuKernels
from raysearch.job.job import TORCH_DTYPE_NAMES
from raysearch.job.layout import WORDS, feature_words
from raysearch.job.model import MAX_LAYERS
from raysearch.job.presets import memory_named_in
from raysearch.job.value import reason_of
from raysearch.journal.records import Failure, Outcome, RecordedRun
from raysearch.space.dimensions import CHOSEN_TO_FIT, DIMENSIONS
from raysearch.text_files import M, nearest

_REQUIRED = (
    *("num_layers", "hidden_size", "num_attention_heads", "vocab_size"),
    *("seq_length", "global_batch_size", "micro_batch_size"),
)
_NARROW = ("fp8", "mxfp8", "nvfp4")
"""People write these as the dtype, though they are only the precision of the products."""
_ENDS = ("first_stage_layers", "last_stage_layers")
_DIMENSIONS = [each for name, each in DIMENSIONS.items() if name != "dp" and not name.startswith("encoder")]
_MEASURED = ("step_time_s", "peak_allocated_gib", "peak_reserved_gib")
_EXPERT_COLUMNS = {"count": "num_experts", "topk": "moe_topk", "ffn_hidden_size": "moe_ffn_hidden_size"}
_DEEPSEEK_SIZES = {"q_lora_rank": 1536, "kv_lora_rank": 512, "rope_head_dim": 64, "v_head_dim": 128}
"""Of latent attention, where the row has none of its own."""
_SWITCHES = (
    *("flash_attention", "fused_kernels", "fused_cross_entropy", "dropout"),
    *("overlap_grad_reduce", "overlap_param_gather"),
)
_KNOWN = frozenset(
    {
        *(*_REQUIRED, *_ENDS, *_MEASURED, *IN_OTHER_UNITS, *_SWITCHES),
        *(*_EXPERT_COLUMNS.values(), *_DEEPSEEK_SIZES),
        *(each.name for each in _DIMENSIONS),
        *("run_id", "notes", "status", "device", "device_memory_gib", "devices_per_node", "world_size", "dp"),
        *("ffn_hidden_size", "num_query_groups", "head_dim", "gated_mlp", "tied_embeddings", "mtp_layers"),
        *("shared_ffn_hidden_size", "shared_experts", "leading_dense_layers", "latent_attention"),
        *("dtype", "grad_dtype", "routing_spread", "recompute_method", "distributed_optimizer"),
        *("features", "precision", "framework", "nvlink_domain"),
    }
)


@dataclass(frozen=True)
class TableRun:
    row: Row
    workload: Workload
    layout: Layout
    device: str | None
    devices_per_node: int | None
    memory_gib: float | None
    not_modelled: tuple[str, ...]
    unknown: tuple[str, ...] = ()
    """Those of its words that are not known at all."""
    nvlink_domain: int | None = None

    def network_of(self, hardware: Hardware) -> Hardware:
        """That hardware with the row's own NVLink domain or superpod."""
        return hardware.with_domain(self.nvlink_domain) if self.nvlink_domain else hardware

    def crossed_other_links(self, hardware: Hardware) -> bool:
        """Whether its domain is not that hardware's, and it was large enough for that to matter."""
        own, usual = self.nvlink_domain, hardware.domain
        return own is not None and own != usual and self.layout.world_size > min(own, usual)

    @property
    def names_features(self) -> bool:
        """Whether it says of any feature that it was on, or off."""
        return bool(self.not_modelled or self.workload.stack.features or self.row.text("features"))

    def overridden(self, devices_per_node: int | None, memory_gib: float | None) -> "TableRun":
        per_node = devices_per_node or self.devices_per_node
        return replace(self, devices_per_node=per_node, memory_gib=memory_gib or self.memory_gib)

    def outcome(self) -> Outcome | None:
        """What was measured. None for a run that failed for an unknown reason."""
        status = (self.row.text("status") or "ok").lower()
        if status not in ("ok", "oom", "error", "timeout"):
            raise CellError(f"{self.row.where('status')} is {status!r}, and not ok, oom, error or timeout")
        if status != "ok":
            return Failure(status="oom", cause="recorded in a run table") if status == "oom" else None
        figures: dict[str, Any] = {}
        for column, (name, unit) in (IN_OTHER_UNITS | {name: (name, 1) for name in _MEASURED}).items():
            if (value := self.row.real(column)) is None:
                continue
            if value <= 0:
                raise CellError(f"{self.row.where(column)} is {value:g}, which is not positive")
            figures[name] = value / unit
        return RecordedRun(**figures) if figures or self.row.text("status") else None


def read_rows(path: Path) -> list[Row]:
    rows = read_sheet(path, _KNOWN, SYNONYMS)
    if not rows:
        raise InputError(f"{path} has a header but no rows")
    columns = rows[0].letters
    for name in _REQUIRED if {"world_size", "dp"} & set(columns) else (*_REQUIRED, "world_size"):
        if name not in columns:
            hint = nearest(name, [column for column in columns if column not in _KNOWN])
            raise InputError(f"{path} has no column {name}. {hint if hint.startswith('Did') else ''}".strip())
    return rows


def ignored_columns(rows: Sequence[Row]) -> list[str]:
    """The columns that hold something and are not read, in the table's order."""
    unknown = (name for row in rows[:1] for name in row.letters if name and name not in _KNOWN)
    return [name[:40] for name in unknown if any(row.text(name) for row in rows)]


def run_id(row: Row) -> str:
    return row.cells.get("run_id") or f"row {row.number}"


def parse_run(row: Row, features: Sequence[str] = ()) -> TableRun:
    """The run that a row describes, with these words added. Raises CellError if it describes none."""
    if row.surplus:
        raise CellError(f"row {row.number} has more cells than the header. Is a separator inside a value?")
    for name in _REQUIRED:
        if row.text(name) is None:
            raise CellError(f"{row.where(name)} is empty")
    notes = row.text("notes") or ""
    row = replace(row, cells=settings_in(notes) | {name: cell for name, cell in row.cells.items() if cell})
    if (narrow := _word(row, "dtype")) in _NARROW:
        row = replace(row, cells=row.cells | {"dtype": "bf16", "precision": row.text("precision") or narrow})
    model = _model(row)
    workload = _built(
        Workload,
        row,
        model=model,
        dtype=_word(row, "dtype") or "bf16",
        stack=_options(row, model),
        **_wholes(row, "seq_length", "global_batch_size"),
    )
    per_node, memory_gib = row.whole("devices_per_node"), row.real("device_memory_gib")
    domain = row.whole("nvlink_domain")
    sizes = {"devices_per_node": per_node, "device_memory_gib": memory_gib, "nvlink_domain": domain}
    for name, value in sizes.items():
        if value is not None and not 0 < value < 2**24:
            raise CellError(f"{row.where(name)} is {value:g}, which is out of range")
    if domain and per_node and domain % per_node:
        raise CellError(f"{row.where('nvlink_domain')} is {domain}, which is not whole nodes of {per_node}")
    device = row.text("device")
    memory_gib = memory_gib or memory_named_in(device or "")
    ends = _ends(row)
    workload, layout, args, not_modelled, unknown = with_features(row, workload, _layout(row), features)
    try:
        layout = recorded_layout(workload, layout, args, ends)
    except InputError as error:
        raise CellError(f"row {row.number}: {error}") from error
    return TableRun(row, workload, layout, device, per_node, memory_gib, not_modelled, unknown, domain)


def _wholes(row: Row, *names: str) -> dict[str, Any]:
    return {name: row.whole(name) for name in names}


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _word(row: Row, name: str) -> str | None:
    text = row.text(name)
    return text and TORCH_DTYPE_NAMES.get(text.lower(), text.lower())


def _setting(row: Row, dimension: Dimension) -> Any:
    if dimension.name in WORDS:
        return _word(row, dimension.name)
    is_a_word = dimension.name in CHOSEN_TO_FIT and (row.text(dimension.name) or "").isalpha()
    return row.switch(dimension.name) if dimension.is_switch or is_a_word else row.whole(dimension.name)


def _built(kind: type[M], row: Row, **fields: Any) -> M:
    try:
        return kind.model_validate(_given(fields))
    except ValidationError as error:
        problem = error.errors()[0]
        reason = reason_of(problem)
        name = str(problem["loc"][0]) if problem["loc"] else ""
        name = _EXPERT_COLUMNS.get(name, name) if kind is Experts else name
        where = f"{row.where(name)} is {row.cells.get(name, '')[:40]!r}" if name else f"row {row.number}"
        raise CellError(f"{where}: {reason}") from error


def _model(row: Row) -> Model:
    """An ungated model is taken to be GPT-style and a gated one Llama-style."""
    gated, hidden = bool(row.switch("gated_mlp")), row.whole("hidden_size") or 0
    ffn, head_dim = row.whole("ffn_hidden_size") or 4 * hidden, row.whole("head_dim")
    experts = latent = None
    if (row.whole("num_experts") or 0) > 1:
        width = row.whole("moe_ffn_hidden_size") or ffn
        experts = _built(
            Experts,
            row,
            count=row.whole("num_experts"),
            topk=row.whole("moe_topk") or 2,
            ffn_hidden_size=width,
            shared_ffn_hidden_size=row.whole("shared_ffn_hidden_size")
            or width * (row.whole("shared_experts") or 0),
            leading_dense_layers=row.whole("leading_dense_layers"),
        )
    if row.switch("latent_attention") or row.text("kv_lora_rank"):
        sizes = _DEEPSEEK_SIZES | _given(_wholes(row, *_DEEPSEEK_SIZES))
        latent = _built(LatentAttention, row, **{name: size or None for name, size in sizes.items()})
        head_dim = head_dim or 128
    return _built(
        Model,
        row,
        **_wholes(row, "num_layers", "hidden_size", "num_attention_heads", "vocab_size", "mtp_layers"),
        ffn_hidden_size=ffn,
        num_query_groups=None if latent else row.whole("num_query_groups"),
        head_dim=head_dim,
        activation="swiglu" if gated else "gelu",
        norm="rms" if gated else "layer",
        learned_positions=None if gated or latent else row.whole("seq_length") or None,
        linear_bias=not gated,
        tied_embeddings=row.switch("tied_embeddings"),
        experts=experts,
        latent_attention=latent,
    )


def _options(row: Row, model: Model) -> FrameworkOptions:
    given = {name: row.switch(name) for name in _SWITCHES}
    usual = {"fused_kernels": (row.text("device") or "").lower() != "cpu", "dropout": not model.gated}
    fields = (
        usual | _given(given) | {"npu_kernels": NpuKernels() if framework_of(row) == "mindspeed" else None}
    )
    fields |= {"grad_dtype": _word(row, "grad_dtype"), "routing_spread": row.real("routing_spread")}
    return _built(FrameworkOptions, row, **fields)


def _ends(row: Row) -> Ends:
    for name in _ENDS:
        if not 0 <= (layers := row.whole(name) or 0) <= MAX_LAYERS:
            raise CellError(f"{row.where(name)} is {layers}: should be 0 to {MAX_LAYERS}")
    return row.whole(_ENDS[0]), row.whole(_ENDS[1])


def _layout(row: Row) -> Layout:
    fields = {each.name: _setting(row, each) for each in _DIMENSIONS}
    if fields["zero_stage"] is None and row.switch("distributed_optimizer"):
        fields["zero_stage"] = 1
    if _word(row, "recompute_method") == "uniform":
        fields["recompute_num_layers"] = None
    for name in ("vpp", "etp", "recompute_num_layers"):
        fields[name] = fields[name] or None
    others = {name: fields.pop(name) for name in list(fields) if name not in Layout.model_fields}
    x = _built(Layout, row, **fields, features=feature_words(others))
    world, dp = row.whole("world_size"), row.whole("dp")
    if world is None and dp is None:
        raise CellError(f"{row.where('world_size')} is empty")
    world = world or x.world_size * (dp or 0)
    if not 0 < world <= 2**24 or world % x.world_size or dp not in (None, world // x.world_size):
        raise CellError(
            f"{row.where('world_size')} is {world}, which is not tp={x.tp} x pp={x.pp} x cp={x.cp} x "
            f"{f'dp={dp}' if dp else 'a whole dp'}"
        )
    return x.replace(dp=world // x.world_size)
