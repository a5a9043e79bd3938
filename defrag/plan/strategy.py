# TEMPORARY ALIASES
from defrag.plan.spans import Strategy as Strategy
