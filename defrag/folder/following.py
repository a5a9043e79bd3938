# TEMPORARY ALIASES
from defrag.folder.caching import FollowedFolder as FollowedFolder  # noqa
