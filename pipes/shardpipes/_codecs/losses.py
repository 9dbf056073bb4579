"""Warnings that a decoded value holds less than its file.

Their texts do not vary with the file, so Python shows each of them once in a process.
"""

from __future__ import annotations

import warnings


class LossWarning(UserWarning):
    """The form that was asked for has no room for some of a file's pages, bands or bits."""


def warn_of_image_loss(what_happens: str, what_to_keep: str) -> None:
    warnings.warn(
        f"{what_happens}. To keep {what_to_keep}, name the field in a pipe of your own, as in "
        'decode(fields={"png": "native"}).',
        LossWarning,
        stacklevel=1,
    )


def warn_of_lost_depth() -> None:
    warn_of_image_loss("An image with more than 8 bits a value is being reduced to 8", "its depth")


def warn_of_lost_pages() -> None:
    warn_of_image_loss("Only the first page or frame of an image that has several is decoded", "them all")
