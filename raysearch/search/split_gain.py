"""What a vision-language pipeline gains from its uneven split."""

from raysearch.cost.estimator import Estimator
from raysearch.job.stages import layers_by_stage
from raysearch.journal.result import Result, Split
from raysearch.search.gain import LARGE_GAIN, Gains
from raysearch.search.shortlist import shortlist
from raysearch.space.degrees import divisors
from raysearch.space.legal import Space


def with_split(estimator: Estimator, result: Result) -> Result:
    """For the best layout that has a split to choose, which need not be the winner."""
    job, model = result.job, result.job.workload.model
    if not model.vision:
        return result
    layout = next((each.layout for each in result.candidates if each.layout.language_layers), None)
    if layout is None and (stages := [n for n in job.fix.get("pp", divisors(job.devices)) if n > 1]):
        fix = {name: values for name, values in job.fix.items() if name not in ("encoder_tp", "encoder_dp")}
        space = Space(job.replace(fix=fix | {"pp": stages, "encoder_pp": (0,)}))
        layout = next(iter(shortlist(estimator, space, 1)), None) if space.count else None
    if layout is None:
        return result
    language, encoder = layers_by_stage(model, layout.replace(encoder_layers=(), language_layers=()))
    even = layout.replace(encoder_layers=encoder, language_layers=language)
    ours, theirs = (estimator.estimate(job.workload, each) for each in (layout, even))
    speedup = theirs.step_time_s / ours.step_time_s
    parts = Gains(estimator, job, None).parts(layout, even) if speedup > LARGE_GAIN else ()
    split = Split(layout=layout, predicted=ours, even=even, even_predicted=theirs, speedup=speedup)
    return result.replace(split=split.replace(gain_parts=parts))
