"""Figures and the HTML report. A plot of one panel takes `ax=`, and every plot returns what it drew on."""

from torchgmm.plot.intervals import em_beside_vi
from torchgmm.plot.items import item_profiles
from torchgmm.plot.page import report
from torchgmm.plot.profile import profiles
from torchgmm.plot.rows import clusters, density, merged, pairs, uncertainty
from torchgmm.plot.summaries import criterion, entropy, silhouette

__all__ = [
    "clusters",
    "criterion",
    "density",
    "em_beside_vi",
    "entropy",
    "item_profiles",
    "merged",
    "pairs",
    "profiles",
    "report",
    "silhouette",
    "uncertainty",
]
