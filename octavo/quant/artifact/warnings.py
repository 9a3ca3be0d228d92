"""Warnings about an artifact that is valid, but may be inaccurate, slow or ineligible for MLPerf."""

from collections.abc import Mapping

from octavo.quant.artifact.artifact import Artifact

MIN_CALIBRATION_TOKENS = 2048
MAX_EXCESS_CLIPPED_FRACTION = 0.01  # in addition to the fraction that the scheme's percentile clips


def collect_warnings(artifact: Artifact, clipped: Mapping[str, float]) -> list[str]:
    """List the warnings. `clipped` is the fraction of each layer's held-out input that was outside its static range."""
    warnings = []
    num_tokens = artifact.provenance.get("tokens")  # 0 if the recipe needs no calibration data
    if num_tokens and num_tokens < MIN_CALIBRATION_TOKENS:
        warnings.append(
            f"calibration used only {num_tokens} tokens; reliable ranges need at least {MIN_CALIBRATION_TOKENS}"
        )

    heavily_clipped = [name for name, fraction in clipped.items() if fraction > _get_clipping_limit(artifact, name)]
    if heavily_clipped:
        worst_name = max(heavily_clipped, key=lambda name: clipped[name])
        warnings.append(
            f"held-out data is clipped heavily in {len(heavily_clipped)} of the layers, most in {worst_name} "
            f"({clipped[worst_name]:.1%} of its values); calibrate on more data, or on data closer to the workload"
        )

    if artifact.retrained:
        warnings.append("the model was retrained, which MLPerf's closed division forbids")

    simulated_names = artifact.qparams.list_simulated_modules()
    if simulated_names:
        warnings.append(
            f"{len(simulated_names)} of the layers, such as {simulated_names[0]}, have no fast kernel and are simulated"
        )
    return warnings


def _get_clipping_limit(artifact: Artifact, name: str) -> float:
    scheme = artifact.qparams.linears.get(name)
    tail_fraction = 0.0 if scheme is None else 1 - scheme.percentile / 100
    return 2 * tail_fraction + MAX_EXCESS_CLIPPED_FRACTION  # a percentile clips both tails
