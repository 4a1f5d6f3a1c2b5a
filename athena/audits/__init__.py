"""Audits of the user's own model and data: extraction, membership inference, inversion, poisoning and availability."""

from athena.audits.data_poisoning.audit import poisoning
from athena.audits.data_poisoning.backdoors import backdoor
from athena.audits.data_poisoning.screening import Suspects, suspects
from athena.audits.data_poisoning.unsupervised import bridge_clusters, shift_centroid
from athena.audits.findings import Audit
from athena.audits.membership_inference.audit import membership
from athena.audits.membership_inference.canaries import exposure
from athena.audits.model_extraction.audit import extraction, tabular_extraction
from athena.audits.model_extraction.equation_solving import extract_kernel, extract_linear, extract_mlp
from athena.audits.model_extraction.feature_grid import extract_encoded
from athena.audits.model_extraction.label_only import extract_boundary, extract_by_retraining
from athena.audits.model_extraction.path_finding import extract_tree
from athena.audits.model_inversion.audit import inversion
from athena.audits.sponge_examples.audit import availability

__all__ = [
    "Audit",
    "Suspects",
    "availability",
    "backdoor",
    "bridge_clusters",
    "exposure",
    "extract_boundary",
    "extract_by_retraining",
    "extract_encoded",
    "extract_kernel",
    "extract_linear",
    "extract_mlp",
    "extract_tree",
    "extraction",
    "inversion",
    "membership",
    "poisoning",
    "shift_centroid",
    "suspects",
    "tabular_extraction",
]
