"""Which part of a model a rank holds.

Ranks are numbered stage by stage. A pipeline stage holds consecutive layers, and its tensor-parallel ranks split their
heads, intermediate size and experts. Rank 0 also holds the embedding and the LM head.
"""

from dataclasses import dataclass

from fairlane.config import Settings


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    tensor_size: int = 1
    stages: int = 1

    @classmethod
    def of(cls, settings: Settings, rank: int = 0) -> "Shard":
        return cls(rank, settings.tensor_parallel_size, settings.pipeline_parallel_size)

    @classmethod
    def stages_of(cls, settings: Settings) -> list["Shard"]:
        """The first of each stage."""
        return [cls.of(settings, rank) for rank in range(0, settings.ranks, settings.tensor_parallel_size)]

    @property
    def ranks(self) -> int:
        return self.tensor_size * self.stages

    @property
    def stage(self) -> int:
        return self.rank // self.tensor_size

    @property
    def tensor_rank(self) -> int:
        """The rank within its stage."""
        return self.rank % self.tensor_size

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def awaits_outputs(self) -> bool:
        """Whether it samples from hidden states that a later stage computes."""
        return self.rank == 0 and self.stages > 1

    def layers(self, count: int, head_layers: float) -> range:
        """This stage's slice of `count` layers. The first has fewer, as its LM head takes as long as `head_layers`."""
        if self.stages == 1:
            return range(count)
        first = max(1, min(count // self.stages, round((count + head_layers) / self.stages - head_layers)))
        starts = [0, *(first + (count - first) * stage // (self.stages - 1) for stage in range(self.stages))]
        return range(starts[self.stage], starts[self.stage + 1])

    def part(self, count: int) -> range:
        """This tensor-parallel rank's slice of `count` heads, channels or experts."""
        each = count // self.tensor_size
        return range(self.tensor_rank * each, (self.tensor_rank + 1) * each)

    def kv_heads(self, count: int) -> range:
        """Those that its query heads read. With more ranks than KV heads, neighbours each hold a copy of one."""
        if count >= self.tensor_size:
            return self.part(count)
        head = self.tensor_rank * count // self.tensor_size
        return range(head, head + 1)


WHOLE_MODEL = Shard()
