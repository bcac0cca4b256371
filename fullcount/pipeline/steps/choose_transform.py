"""Transform: fits a plan or a preprocessing_fn, and applies it."""

from fullcount.pipeline.settings import TransformSettings
from fullcount.pipeline.step import Execution


def transform(settings: TransformSettings, execution: Execution) -> None:
    if settings.has_function:
        from fullcount.pipeline.steps.function_transform import transform_by_function

        transform_by_function(settings, execution)
    else:
        from fullcount.pipeline.steps.plan_transform import transform_by_plan

        transform_by_plan(settings, execution)
