"""What `compress` returns."""

from collections.abc import Iterable, Sequence

from demitasse._native import CompressedLayer


class CompressionReport(list[CompressedLayer]):
    """A list with each tensor of weights, and how the new model compares with the original.

    Attributes:
        sizes: the bytes of the original, and those of the new file.
        cosine: the mean cosine between the two models' outputs, after each row's own mean is taken
            away. Of several outputs, it is the worst one's. None if the result is unchecked.
        seconds: how long one run of each takes, or None.
        remark: which inputs they were run on, or why the result is unchecked.
    """

    def __init__(
        self,
        layers: Iterable[CompressedLayer],
        sizes: Sequence[int],
        cosine: float | None,
        seconds: Sequence[float] | None,
        remark: str,
    ) -> None:
        super().__init__(layers)
        self.sizes, self.cosine, self.remark = tuple(sizes), cosine, remark
        self.seconds = None if seconds is None else tuple(seconds)

    def __repr__(self) -> str:
        facts = f"sizes={self.sizes}, cosine={self.cosine}, seconds={self.seconds}"
        return f"<demitasse.CompressionReport of {len(self)} tensors: {facts}>"
