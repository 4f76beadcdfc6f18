"""A permutation result's attributes as sentences for a methods section."""

from collections.abc import Mapping
from typing import Any

_EXCHANGES = {"within": "within each {}", "whole": "by whole {}", "both": "by whole {0} and within each {0}"}
_NEIGHBOURS = {
    6: "faces",
    4: "faces",
    18: "faces or edges",
    8: "faces or edges",
    26: "faces, edges or corners",
}


def correction(statistic: str, scale: str, step_down: bool, pareto: bool) -> str:
    name = {"stat": f"max-{scale}", "tfce": "TFCE"}.get(statistic, statistic.replace("_", "-"))
    return f"{'step-down ' if step_down else ''}{name} permutation{' (Pareto tail)' if pareto else ''}"


def methods(attrs: Mapping[str, Any], gaps: bool, robust: bool) -> str:
    sentences = [_shuffling(attrs), _errors(attrs)]
    if robust:
        sentences.append("The robust fit was repeated for every shuffle.")
    if gaps and attrs["shuffle"] != "flip":
        sentences.append(
            "Missing values moved with their rows, and each outcome was refitted on the rows it had."
        )
    if attrs["null_scale"] == "z":
        sentences.append("Statistics were converted to z, since degrees of freedom differ between outcomes.")
    sentences.append(_family(attrs))
    if attrs["pareto"]:
        sentences.append(
            "Where fewer than 10 shuffles reached the observed value, the corrected p-value was taken from "
            "a generalised Pareto distribution fitted to the tail of the maxima."
        )
    return " ".join(filter(None, sentences))


def _shuffling(attrs: Mapping[str, Any]) -> str:
    count = attrs["n_shuffles"]
    amount = (
        f"all {count:,} distinct arrangements"
        if attrs["exhaustive"]
        else f"{count:,} arrangements (the observed one, and others drawn at random with seed {attrs['seed']})"
    )
    flips = f"flipping signs by whole {attrs['flipped']}" if "flipped" in attrs else "flipping signs"
    if attrs["method"] == "wild":
        return f"P-values came from a wild bootstrap of the null model's residuals, {flips}, over {amount}."
    rules = [
        _EXCHANGES[rule].format(name) for name, rule in zip(attrs["blocks"], attrs["exchange"], strict=True)
    ]
    permutations = f"permuting rows {', then '.join(rules)}".strip()
    how = {"permute": permutations, "flip": flips, "both": f"{permutations} and {flips}"}[attrs["shuffle"]]
    method = "Smith's method" if attrs["method"] == "smith" else "the Freedman-Lane method"
    return f"P-values came from {method}, {how}, over {amount}."


def _errors(attrs: Mapping[str, Any]) -> str:
    if "variance_groups" in attrs:
        return f"The statistic was Welch's, with a variance for each level of {attrs['variance_groups']}."
    return f"The statistic used {attrs['null_errors']} sandwich errors." if "null_errors" in attrs else ""


def _family(attrs: Mapping[str, Any]) -> str:
    start, scale = "The family-wise error rate was controlled by the", attrs["null_scale"]
    if attrs["statistic"] == "stat":
        steps = "Westfall and Young's step-down procedure" if attrs["step_down"] else "a single step"
        return f"{start} most extreme {scale} over all outcomes, in {steps}."
    touching = {
        "grid": f"sharing {_NEIGHBOURS.get(attrs['connectivity'])}",
        "mesh": "joined on the mesh",
        "adjacency": "joined by a given adjacency",
    }[attrs["neighbours"]]
    extent = "area" if attrs["extent"] == "area" else "the number of outcomes"
    layout = f"Neighbours were outcomes {touching}, and extent was measured as {extent}."
    if attrs["statistic"] == "tfce":
        powers = f"E = {attrs['tfce_e']:g}, H = {attrs['tfce_h']:g}"
        enhancement = f"threshold-free cluster enhancement of {scale} ({powers}, integrated exactly)"
        return f"{start} maximum of the {enhancement}. {layout}"
    measure = {
        None: "size",
        "sum": f"mass (the sum of {scale})",
        "excess": f"mass (the excess of {scale} over the threshold)",
    }
    sides = (
        "" if attrs["test"] == "F" else "two-sided " if attrs["alternative"] == "two-sided" else "one-sided "
    )
    forming = f"a {sides}p < {attrs['cluster_threshold']:g} ({scale} beyond {attrs['cluster_height']:.3g})"
    return (
        f"{start} largest cluster {measure[attrs.get('mass')]}, with clusters formed at {forming}. {layout}"
    )
