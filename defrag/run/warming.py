# TEMPORARY ALIASES
from defrag.api.warm import compile_planner_in_background as compiling_beside  # noqa
