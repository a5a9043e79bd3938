# TEMPORARY ALIASES
from defrag.api.datasets import check_isolation as check_isolation
