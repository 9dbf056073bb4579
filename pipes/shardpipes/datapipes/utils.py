"""The class of the streams that the ported openers and archive loaders give."""

from torch.utils.data.datapipes.utils.common import StreamWrapper

__all__ = ["StreamWrapper"]
