"""The loss scaler's two decisions, each fused with the `assign` of its result."""

from ...kernels.loss_scale import plan_adjust, plan_judge
from ..dispatch import Op


class JudgeStep(Op):
    writes = (0, 1)
    planner = plan_judge


class AdjustScale(Op):
    writes = (0, 1, 2)
    planner = plan_adjust


JUDGE_STEP, ADJUST_SCALE = JudgeStep(), AdjustScale()
