"""From IR to a plan: reductions, normal form, staging and fusion."""

from tff_lite.compiler.plans import Plan, compile_plan, plan_of
