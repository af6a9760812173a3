"""The layers that cut a matrix among the ranks."""

from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer


class RowParallel(nn.Cell):
    """A Dense that takes this rank's channels, and gives the whole result on every rank.

    The layer before it is a plain Dense with this rank's share of the outputs.
    """

    def __init__(self, inputs: int, outputs: int, ranks: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = Parameter(initializer("normal", (outputs, inputs // ranks)))
        self.bias = Parameter(initializer("zeros", (outputs,))) if bias else None
        self.all_reduce = ops.AllReduce()

    def construct(self, x: Tensor) -> Tensor:
        total = self.all_reduce(ops.dense(x, self.weight))
        return total if self.bias is None else total + self.bias  # once, not on each rank


class VocabularyParallel(nn.Cell):
    """An embedding of which each rank has some tokens, and gives zeros for the others."""

    def __init__(self, tokens: int, width: int, rank: int, ranks: int) -> None:
        super().__init__()
        self.count = tokens // ranks
        self.first = rank * self.count
        self.embedding_table = Parameter(initializer("normal", (self.count, width)))
        self.all_reduce = ops.AllReduce()

    def construct(self, input_ids: Tensor) -> Tensor:
        local = input_ids - self.first
        held = ops.clamp(local, 0, self.count - 1)
        rows = ops.gather(self.embedding_table, held, 0)
        return self.all_reduce(rows * (held == local).astype(rows.dtype)[..., None])


class Gathered(nn.Cell):
    """A Dense of which each rank computes some outputs, and every rank gets them all."""

    def __init__(self, inputs: int, outputs: int, ranks: int) -> None:
        super().__init__()
        self.ranks = ranks
        self.weight = Parameter(initializer("normal", (outputs // ranks, inputs)))
        self.all_gather = ops.AllGather()

    def construct(self, x: Tensor) -> Tensor:
        stacked = self.all_gather(ops.dense(x, self.weight))  # along axis 0
        return ops.cat(ops.chunk(stacked, self.ranks, 0), -1)
