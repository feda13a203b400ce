"""A bundle in a lower precision: its graphs, a new calibration, and what the rounding costs."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from limphome.calibration.fit import fit_calibration, fitted_outputs, of_target
from limphome.calibration.kinds.base import Assessor
from limphome.calibration.kinds.table import assessor_of
from limphome.calibration.metrics import Measure, Truth
from limphome.export.graphs.precision import count_lowered, lower
from limphome.export.graphs.write_bundle import BundleDraft, known_outputs_of
from limphome.runtime.common.terminal import progress_bar, tabulate
from limphome.runtime.common.types import Doubles, Floats, Ints
from limphome.runtime.errors import CheckError
from limphome.runtime.inference import bundle as formats
from limphome.runtime.inference.backends.base import TOLERANCES, Backend
from limphome.runtime.inference.backends.onnx_runtime import OnnxRuntimeBackend
from limphome.runtime.inference.bundle import Bundle, Outputs, Precision
from limphome.runtime.offline.dataset import Dataset, evenly
from limphome.runtime.rig.targets import Target
from limphome.runtime.subsets import mask_of, names_of, text_of

log = logging.getLogger(__name__)

MAX_LOSS = 0.01  # of accuracy, or in RMSE as a share of the truth's deviation
RANGE_WINDOWS = 512  # for each graph, to find the ranges of its layers
TENSOR_WINDOWS = 16  # of each subset, on which tensors are compared


def lowered(draft: BundleDraft, exact: Bundle, precision: Precision, scratch: Path) -> BundleDraft:
    """Return the draft in a lower precision, with a new calibration and new known outputs.

    Refuses a precision that costs a subset too much against the FP32 bundle `exact`.
    """
    draft = _with_lowered_graphs(draft, precision)
    held_out = draft.evidence.held_out
    dataset = held_out.dataset
    assessors = [assessor_of(own) for own in exact.answerers if own.target.has_truth]
    # For each target and subset, the scores before and after.
    scores: dict[Assessor, dict[str, list[float]]] = {assessor: {} for assessor in assessors}
    with OnnxRuntimeBackend(exact) as before, OnnxRuntimeBackend(draft.write(scratch)) as after:

        def outputs_of(subset: int, examples: Ints) -> Outputs:
            chosen = dataset.select(examples)
            choices = np.full((1, len(chosen)), subset)
            old = fitted_outputs(before, choices, chosen)
            new = fitted_outputs(after, choices, chosen)
            # The model may have been trained on these windows. So what rounding does to its outputs
            # is carried over to the outputs that the calibration was fitted on, which come from a
            # model that was not.
            honest = held_out.outputs_of(subset, examples)
            rounded = {name: new[name][0] + (honest[name] - old[name][0]) for name in honest}
            for assessor, by_subset in scores.items():
                truth = chosen.truth[assessor.target.name]
                if not np.isnan(truth).all():
                    by_subset[text_of(names_of(subset, dataset.rig.sensor_names))] = [
                        _score(assessor, subset, outputs, truth) for outputs in (honest, rounded)
                    ]
            return rounded

        coverage = draft.evidence.calibration.coverage
        calibration = fit_calibration(dataset, held_out.subsets, outputs_of, coverage)
        known = dataclasses.replace(draft.known, outputs=known_outputs_of(after, draft.known))
        _judge_tensors(before, after, dataset)
    for assessor, by_subset in scores.items():
        _judge(assessor.target, assessor.measure, by_subset, precision)
    evidence = dataclasses.replace(draft.evidence, calibration=calibration)
    return dataclasses.replace(draft, evidence=evidence, known=known)


def _with_lowered_graphs(draft: BundleDraft, precision: Precision) -> BundleDraft:
    dataset = draft.evidence.held_out.dataset
    subsets = draft.known.subsets.tolist()
    graphs = {}
    for own, graph in progress_bar(precision, "graph", draft.tick_graphs.items()):
        graphs[own] = lower(graph, precision, _feeds(dataset, subsets if own is None else [own]))
    count = max(map(count_lowered, graphs.values()))
    if not count:
        raise CheckError(
            f"The model has no layer that can be lowered to {precision}. Export it in fp32."
        )
    log.info("Up to %d layers of a graph are in %s.", count, precision)
    baselines = {
        name: graph
        for name, graph in draft.batched_graphs.items()
        if name == formats.BASELINES_GRAPH
    }
    return dataclasses.replace(
        draft, tick_graphs=graphs, batched_graphs=baselines, precision=precision
    )


def _examples_of(dataset: Dataset, subset: int) -> Ints:
    """Sensors that were never seen together get all the examples."""
    examples = dataset.with_subset(subset)
    return examples if len(examples) else np.arange(len(dataset))


def _feeds(dataset: Dataset, subsets: Sequence[int]) -> Iterator[dict[str, Floats]]:
    names = list(map(formats.input_name, dataset.rig.sensors))
    for subset in subsets:
        present = mask_of(subset, len(names))[None].astype(np.float32)
        examples = _examples_of(dataset, subset)
        for example in examples[:: math.ceil(len(examples) * len(subsets) / RANGE_WINDOWS)]:
            yield {
                **dict(zip(names, dataset.take(example[None]), strict=True)),
                formats.PRESENT_INPUT: present,
            }


def _score(assessor: Assessor, subset: int, outputs: Outputs, truth: Doubles) -> float:
    subsets = np.full(len(truth), subset)
    estimates = assessor.answerer.estimate(subsets, outputs[assessor.target.output])
    sums = assessor.sums(assessor.outcomes(estimates, Truth(truth)))
    return float(assessor.measure.of_sums(sums[0]))


def _judge(
    target: Target, measure: Measure, scores: Mapping[str, Sequence[float]], precision: Precision
) -> None:
    losses = {
        name: measure.sign * (old - new) / measure.scale for name, (old, new) in scores.items()
    }
    form = ".4g" if measure.is_error else ".2%"
    rows = [
        (name, format(old, form), format(new, form), f"{100 * losses[name]:.2f}")
        for name, (old, new) in scores.items()
    ]
    lost = "% of deviation lost" if measure.is_error else "points lost"
    log.info(
        "%s%s on the calibration windows, computed on the CPU:\n%s",
        "RMSE" if measure.is_error else "Accuracy",
        of_target(target),
        tabulate(("sensors", "fp32", precision, lost), rows),
    )
    costly = [name for name, loss in losses.items() if loss > MAX_LOSS]
    if costly:
        cost = (
            f"{MAX_LOSS * measure.scale:.2g} in the RMSE"
            if measure.is_error
            else f"{100 * MAX_LOSS:g} point of accuracy"
        )
        raise CheckError(
            f"{precision} costs more than {cost}{of_target(target)} with {', '.join(costly)}. "
            "Choose a higher precision."
        )


def _judge_tensors(before: Backend, after: Backend, dataset: Dataset) -> None:
    """A tensor has no truth, so its median window must stay as near to FP32 as two back ends."""
    bundle = after.bundle
    precision = bundle.manifest.precision
    for answerer in (own for own in bundle.answerers if not own.target.has_truth):
        name = answerer.target.output
        errors = {}
        for subset in bundle.known.subsets.tolist():
            chosen = dataset.select(evenly(_examples_of(dataset, subset), TENSOR_WINDOWS))
            choices = np.full((1, len(chosen)), subset)
            old = before.infer_many(choices, chosen.windows)[name][0]
            new = after.infer_many(choices, chosen.windows)[name][0]
            errors[subset] = np.median(list(map(answerer.output_error, new, old)))
        worst = max(errors, key=errors.__getitem__)
        moved = (
            f"{precision} moves {answerer.target.name} by {errors[worst]:.2g} of its largest value "
            f"with {text_of(names_of(worst, bundle.rig.sensor_names))}"
        )
        if errors[worst] > TOLERANCES[precision]:
            raise CheckError(
                f"{moved}, and {TOLERANCES[precision]:g} is allowed. Choose a higher precision."
            )
        log.info("%s, and by no more with any other subset.", moved)
