# TEMPORARY ALIASES
from defrag.inheritance import RunSettings as Heritage  # noqa
from defrag.inheritance import inherit_constraints as inherit_ties  # noqa

__all__ = ['Heritage', 'inherit_ties']  # noqa
