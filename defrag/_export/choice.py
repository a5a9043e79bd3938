"""Which writer an export gets, and whether it can carry what is asked of it."""

from .._core.errors import DefragError, checked
from .._core.options import ATTENTION, ExportFormatName
from .._core.tables import table_of
from .part import ExportFormat

EXPORT_FORMATS = table_of(f"{__package__}.formats", ExportFormat, ExportFormatName)


def export_format(
    name: str, has_targets: bool, attention: str | None, batch_size: int | None, masks: bool
) -> ExportFormat:
    def able(what: str) -> str:
        return ", ".join(name for name, other in EXPORT_FORMATS.items() if what in other.carries)

    form = EXPORT_FORMATS[checked("format", name, kind=str, choices=EXPORT_FORMATS)]
    if has_targets and "labels" not in form.carries:
        problem = "cannot carry labels, so prompts would be trained on"
        raise DefragError(f"{name} {problem}: use {able('labels')}")
    checked("attention", attention or "group", kind=str, choices=ATTENTION)
    if attention and "attention" not in form.carries:
        raise DefragError(f"{name} cannot carry attention spans; {able('attention')} can")
    if batch_size is not None:
        checked("batch_size", batch_size, kind=int, low=1)
    if batch_size and not form.batch_size:
        batched = " and ".join(name for name, other in EXPORT_FORMATS.items() if other.batch_size)
        raise DefragError(f"--batch-size is for the {batched} formats")
    if masks != ("masking" in form.carries):
        raise DefragError(f"--format {able('masking')} and --mask-token go together")
    return form
