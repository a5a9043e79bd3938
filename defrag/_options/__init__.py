"""Every option, declared once, and the checked settings of a run."""
