"""The dialects of CSV tables. Each says which columns the host looks a row up by."""

import re
from collections.abc import Collection
from typing import NamedTuple

_SIZES = r"(?i:[bmnk])|token|model_dim|inter_dim|expert|topk"
# In lower case only: BIAS or OUT_DTYPE is a constexpr.
_KEYS = r"(?i:cu_num)|(q_|in|out)?dtype(_\w+)?|act_type|q_type|use_g1u1|doweight_stage1|bias|scaleAB|bpreshuffle"
_MEASUREMENTS = r"(?i:(us|ms|tflops|bw|err|err_?ratio)\d?|time(_[mun]s)?|Unnamed: 0|)"


class CsvDialect(NamedTuple):
    """Patterns of column names. Any other column is part of the config."""

    sizes: str = _SIZES
    keys: str = _KEYS
    measurements: str = _MEASUREMENTS
    # The architecture that the host assumes for a row that gives only `cu_num`.
    architectures: tuple[tuple[int, str], ...] = ()
    # A column, and the value in it that makes the host skip the row.
    skips: tuple[str, str] | None = None

    def is_size(self, name: str) -> bool:
        return re.fullmatch(self.sizes, name) is not None

    def is_key(self, name: str) -> bool:
        return self.is_size(name) or re.fullmatch(self.keys, name) is not None

    def is_measurement(self, name: str) -> bool:
        return re.fullmatch(self.measurements, name) is not None


CSV_DIALECTS = {
    "csv": CsvDialect(),
    "aiter-fmoe": CsvDialect(
        keys=_KEYS + "|shared_expert_id|hidden_pad|intermediate_pad|gate_mode",
        measurements=_MEASUREMENTS + "|_tag",
        architectures=((80, "gfx942"), (304, "gfx942"), (256, "gfx950")),
        skips=("_tag", "flydsl_fallback"),
    ),
    "aiter-gdn": CsvDialect(
        sizes=_SIZES + "|V|BT|H|Hg|T_flat|total_chunks|max_seq_chunks|sq|num_[kv]_heads|head_[kv]_dim",
        keys=_KEYS + "|use_(g|gk|h0)|store_fs|save_vn|is_varlen|wu_contig|(snapshot|state)_bf16|state_dtype",
        measurements=_MEASUREMENTS + "|duration",
    ),
}
_SIGNS = (
    ("aiter-fmoe", {"cu_num", "token", "model_dim", "inter_dim", "doweight_stage1"}),
    ("aiter-gdn", {"Hg", "use_h0", "store_fs"}),
    ("aiter-gdn", {"sq", "num_k_heads", "head_v_dim"}),
)


def detect_dialect(columns: Collection[str]) -> str:
    return next((name for name, signs in _SIGNS if signs.issubset(columns)), "csv")
