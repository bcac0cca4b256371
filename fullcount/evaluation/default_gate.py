"""The gate of a config that pushes and states none: it stops a model that is clearly worse."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fullcount.errors import listing
from fullcount.evaluation.comparison import Losses

# Clearly worse: by more than chance, and by this share of the loss.
_LEAST_EXCESS = 0.02
# Errors in a few rows or periods widen their own margin, however large they are. So this many times
# the loss is clearly worse too, unless both are next to nothing. Heavy tails often double a loss.
_FAR_WORSE = 10
# A model's skill is the share of a constant's loss that it saves. It has collapsed if it falls by
# this much and to under half. The second fall is enough if inputs were lost, or if nothing else
# compares the models.
_COLLAPSE, _SLIGHT_FALL = 0.1, 0.02


class EarlierResult(NamedTuple):
    """The baseline's skill on its own eval rows, and its inputs that are now gone or empty.

    It `stands_in` for a comparison if the same rows were only dealt to the splits anew. Its
    `other_outputs` are described if callers would get others from the new model.
    """

    skill: float
    lost_inputs: Sequence[str]
    stands_in: bool = False
    other_outputs: str | None = None


def check_defaults(
    loss: str, constant: Losses | None, baseline: Losses | None, earlier: EarlierResult | None
) -> tuple[int, list[dict[str, Any]]]:
    """How many checks were made, and those that failed."""
    failures = [
        _failure(loss, losses, f"clearly worse than the {losses.theirs:.6g} of {other}.")
        for other, losses in (("a constant prediction", constant), ("the model in use", baseline))
        if losses and _is_clearly_worse(losses, constant)
    ]
    if constant and earlier and not failures:
        failures += _collapses(loss, constant, earlier)
    return sum(map(bool, [constant, baseline, constant and earlier])), failures


def _is_clearly_worse(losses: Losses, constant: Losses | None) -> bool:
    far = max((_FAR_WORSE - 1) * losses.theirs, _SLIGHT_FALL * (constant or losses).theirs)
    return losses.ours - losses.theirs > max(min(losses.margin, far), _LEAST_EXCESS * losses.theirs)


def _collapses(loss: str, constant: Losses, earlier: EarlierResult) -> Iterator[dict[str, Any]]:
    """Broken rows make the model in use look as bad as the new one, so its own result counts."""
    if earlier.other_outputs:
        cause = (
            f"but the model in use {earlier.other_outputs}. If the change is meant, `promote` "
            "this model."
        )
        yield _failure(loss, constant, cause)
    if earlier.other_outputs or not constant.theirs:
        return
    skill = 1 - constant.ours / constant.theirs
    # The wider margin spares sound models of heavy-tailed labels, where nothing else is amiss.
    least, margin = max(_COLLAPSE, earlier.skill / 2), constant.margin / constant.theirs
    if earlier.lost_inputs or earlier.stands_in:
        least, margin = _SLIGHT_FALL, min(margin, constant.ratio_margin)
    # The earlier result had about the same margin.
    if earlier.skill - skill > max(least, margin * 2**0.5):
        lost = f" The data has lost {listing(earlier.lost_inputs)}." if earlier.lost_inputs else ""
        cause = (
            f"which saves {max(0, skill):.0%} of a constant's, where the model in use saved "
            f"{earlier.skill:.0%} on its own eval rows.{lost}"
        )
        if share := constant.outlying_share:
            cause += f" Most of the loss is in {100 * share:.2g}% of the rows, so check the labels."
        yield _failure(loss, constant, cause)


def _failure(loss: str, losses: Losses, cause: str) -> dict[str, Any]:
    figures: Mapping[str, Any] = {"value": losses.ours, "baseline": losses.theirs, "by": None}
    description = f"{loss} is {losses.ours:.6g}, {cause}"
    return {"metric": loss, "slice": {}, "threshold": {}, **figures, "description": description}
