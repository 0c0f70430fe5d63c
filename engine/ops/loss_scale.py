"""The loss scaler's two decisions, each fused with the `assign` of its result."""

from ...kernels.loss_scale import plan_adjust, plan_judge
from ...kernels.plan import Buffer, Plan
from ..dispatch import Op


class JudgeStep(Op):
    writes = (0, 1)

    def plan(self, plan: Plan, *inputs: Buffer) -> Buffer:
        return plan_judge(plan, *inputs)


class AdjustScale(Op):
    writes = (0, 1, 2)

    def plan(self, plan: Plan, *inputs: Buffer) -> tuple[()]:
        plan_adjust(plan, inputs[:3], inputs[3:])
        return ()


JUDGE_STEP, ADJUST_SCALE = JudgeStep(), AdjustScale()
