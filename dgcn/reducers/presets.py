"""The named reducers, each a choice of parts."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from dgcn.reducers.codings import Coding, Exponents, Signed, Split
from dgcn.reducers.compressor import AllReduce, Compressor
from dgcn.reducers.corrected import CandidateTopK, LocalTopK, RandomK, Signum, Sketched, TrueTopK
from dgcn.reducers.dense import AllGather, HalfPrecision
from dgcn.reducers.elias import Elias
from dgcn.reducers.greedy import Greedy
from dgcn.reducers.grids import Norm, Spacing
from dgcn.reducers.low_rank import LowRank
from dgcn.reducers.quantisers import LocalScale, MultiScale, SharedScale
from dgcn.reducers.selection import DEFAULT_RATIO
from dgcn.reducers.sparsifiers import RandomSharedScale, RandomTwoScale, SparseRing, TopK


@dataclass(frozen=True)
class Preset:
    name: str
    alias: str
    """Its name in earlier implementations, if it has one."""
    summary: str
    kind: type[Compressor]
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `kind` that make the preset what it is; the others are its options."""
    floors: Mapping[str, int] = field(default_factory=dict)
    """The defaults of `min_numel` and `min_k`, unless the spec itself says how much to send."""

    def options(self) -> dict[str, Any]:
        """Each option's default."""
        fields: tuple[Any, ...] = dataclasses.fields(self.kind) if dataclasses.is_dataclass(self.kind) else ()
        defaults = {
            option.name: option.default
            for option in fields
            if option.init and option.name not in self.fixed and option.default_factory is dataclasses.MISSING
        }
        return defaults | dict(self.floors)

    def build(self, given: Mapping[str, Any]) -> Compressor:
        sizes = self.options().keys() & {"k", "ratio", "block", "rank"} or {"bits"}
        floors = {} if sizes & given.keys() else self.floors
        return self.kind(**{**self.fixed, **floors, **given})


def _local(coding: Coding, grid: Spacing = "uniform", norm: Norm = "max", **more: int) -> dict[str, Any]:
    return {"coding": coding, "grid": grid, "norm": norm, **more}


def _shared(grid: Spacing = "uniform", norm: Norm = "max", **switches: bool) -> dict[str, Any]:
    fixed = {"grid": grid, "norm": norm, "truncated": False, "always_lanes": False, "error_feedback": False, **switches}
    return fixed if fixed["truncated"] else {**fixed, "min_numel": 0}


# Presets that drop small values starve a small model, and save little on it. So by default they sum small tensors
# exactly and keep enough of the rest; more of it if they choose at random.
_DROPPING = {"min_numel": 2**14}
_SPARSE = {**_DROPPING, "min_k": 2**11}
_RANDOM = {**_DROPPING, "min_k": 2**14}

_BY_COUNT = {"ratio": DEFAULT_RATIO}
_BY_RATIO = {"k": None}

# fmt: off
PRESETS = (
    Preset("dense", "NoneAll", "The exact sum, by all-reduce.", AllReduce),
    Preset("dense-gather", "None", "The exact sum, by all-gather and addition in rank order.", AllGather),
    Preset("fp16", "", "All-reduce in float16.", HalfPrecision, {"dtype": torch.float16}),
    Preset("bf16", "", "All-reduce in bfloat16.", HalfPrecision, {"dtype": torch.bfloat16}),

    Preset("qsgd-elias", "QSGD", "Uniform levels of each rank's L2 norm, Elias-coded; gathered.",
           LocalScale, _local(Elias(), norm="l2")),
    Preset("qsgd-split", "QSGDWEC", "Uniform levels of each rank's maximum, with the signs apart; gathered.",
           LocalScale, _local(Split())),
    Preset("qsgd", "QSGDWECMod", "Signed uniform levels of each rank's maximum; gathered.",
           LocalScale, _local(Signed())),
    Preset("qsgd-packed", "QSGDBP", "As qsgd-split, with small levels packed more tightly; at most 8 bits.",
           LocalScale, _local(Greedy())),
    Preset("terngrad-split", "TernGrad", "qsgd-split with one bit.",
           LocalScale, _local(Split(), bits=1)),
    Preset("terngrad", "TernGradMod", "qsgd with one bit: -1, 0 or 1 times each rank's maximum.",
           LocalScale, _local(Signed(), bits=1)),
    Preset("nuqsgd", "NUQSGDMod", "Power-of-two levels of each rank's L2 norm, as exponents; gathered.",
           LocalScale, _local(Exponents(), "pow2", "l2")),

    Preset("qsgd-maxnorm", "QSGDMaxNorm", "Uniform levels of the maximum over all ranks; all-reduced.",
           SharedScale, _shared()),
    Preset("qsgd-maxnorm-packed", "QSGDBPAll", "As qsgd-maxnorm, always in the narrowest fields that hold the sum.",
           SharedScale, _shared(always_lanes=True)),
    Preset("qsgd-trunc", "QSGDMaxNormBiased", "As qsgd-maxnorm, rounded toward zero.",
           SharedScale, _shared(truncated=True), floors=_DROPPING),
    Preset("qsgd-trunc-ef", "QSGDMaxNormBiasedMemory", "qsgd-trunc with error feedback.",
           SharedScale, _shared(truncated=True, error_feedback=True), floors=_DROPPING),
    Preset("nuqsgd-maxnorm", "NUQSGDMaxNorm", "Power-of-two levels of the largest L2 norm; all-reduced.",
           SharedScale, _shared("pow2", "l2")),
    Preset("nuqsgd-trunc", "NUQSGDMaxNormBiased", "Power-of-two levels of the shared maximum, rounded toward zero.",
           SharedScale, _shared("pow2", truncated=True), floors=_DROPPING),
    Preset("nuqsgd-trunc-ef", "NUQSGDMaxNormBiasedMemory", "nuqsgd-trunc with error feedback.",
           SharedScale, _shared("pow2", truncated=True, error_feedback=True), floors=_DROPPING),
    Preset("qsgd-twoscale", "QSGDMaxNormTwoScale", "As qsgd-maxnorm, with a second, finer grid for small values.",
           MultiScale, {"scales": 2}),
    Preset("qsgd-multiscale", "QSGDMaxNormMultiScale", "As qsgd-twoscale, with any number of grids.",
           MultiScale, {"scales": None}),

    Preset("randk-maxnorm", "GlobalRandKMaxNorm", "k shared random coordinates (none: 1%), then qsgd-maxnorm.",
           RandomSharedScale, floors=_RANDOM),
    Preset("randk-twoscale", "GlobalRandKMaxNormTwoScale", "k shared random coordinates, then qsgd-twoscale.",
           RandomTwoScale, floors=_RANDOM),
    Preset("topk", "TopK", "The k largest of each tensor (none: 1%), with error feedback.",
           TopK, {**_BY_COUNT, "flat": False}, floors=_SPARSE),
    Preset("topk-ratio", "TopKRatio", "The largest share of each tensor, with error feedback.",
           TopK, {**_BY_RATIO, "flat": False}, floors=_SPARSE),
    Preset("topk-flat", "GlobalTopK", "The k largest of all tensors together (none: 1%), with error feedback.",
           TopK, {**_BY_COUNT, "flat": True}, floors=_SPARSE),
    Preset("topk-flat-ratio", "GlobalTopKRatio", "The largest share of all tensors together, with error feedback.",
           TopK, {**_BY_RATIO, "flat": True}, floors=_SPARSE),
    Preset("topk-ring", "SparCML", "The k largest of each block (none: all) over a sparse ring, with error feedback.",
           SparseRing, floors=_SPARSE),
    Preset("powersgd", "RankK", "A low-rank approximation of each matrix, with error feedback; vectors are exact.",
           LowRank, floors=_DROPPING),

    Preset("sketch", "SketchedSGD", "The k largest (none: 1%) of a summed count sketch; p2 > 0 fetches exact values.",
           Sketched, floors=_SPARSE),
    Preset("true-topk", "trueTopk", "The k largest of the exact sum: a baseline for quality that saves no bytes.",
           TrueTopK, floors=_SPARSE),
    Preset("local-topk", "localTopk", "The sum of each rank's k largest; p2 > 0 fetches that sum's largest p2*k.",
           LocalTopK, floors=_SPARSE),
    Preset("pkk", "Pkk", "Each rank proposes its largest p2*k, and the best k are fetched.",
           CandidateTopK, floors=_SPARSE),
    Preset("randk", "randomK", "The exact sum at k shared random coordinates; the rest accumulates.",
           RandomK, floors=_RANDOM),
    Preset("signum", "majority vote", "The majority of the ranks' signs.",
           Signum, {"accumulate_error": False}),
)
# fmt: on
