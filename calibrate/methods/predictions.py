"""How far a language model's predictions are from the float model's."""

import numpy as np

from qtools.dtypes import Array

POOR_KL = 0.5  # nats a token


def compare_predictions(wanted: Array, got: Array, following: Array) -> Array:
    """From logits [..., vocabulary]. For each token: the divergence, whether the two agree, and each one's loss."""
    rows = []
    for want, have, token in zip(*(x.reshape(-1, x.shape[-1]) for x in (wanted, got)), following, strict=False):
        want, have = _log_softmax(want), _log_softmax(np.nan_to_num(have, nan=-1e30))
        divergence = np.exp(want) @ np.where(np.isfinite(want), want - have, 0)
        rows.append((max(divergence, 0), want.argmax() == have.argmax(), -have[token], -want[token]))
    return np.array(rows, np.float64).reshape(-1, 4)


def language_figures(compared: Array) -> dict[str, float]:
    kl, agreement, *losses = compared.mean(0).tolist()
    perplexity, float_perplexity = np.exp(np.minimum(losses, 700)).tolist()
    return {
        "tokens": len(compared),
        "kl": kl,
        "agreement": agreement,
        "perplexity": perplexity,
        "float_perplexity": float_perplexity,
    }


def describe_language(figures: dict[str, float]) -> str:
    return (
        f"Over {figures['tokens']} tokens: KL divergence {figures['kl']:.3g}, the same next token "
        f"{figures['agreement']:.1%} of the time, and perplexity {figures['perplexity']:.4g} "
        f"(float: {figures['float_perplexity']:.4g})."
    )


@np.errstate(invalid="ignore")  # a damaged model gives NaN, which the figures then show
def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
