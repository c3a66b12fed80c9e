"""A sequence as the scheduler sees it, which is by lengths and pages alone; and one step's batch."""

from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class Sequence:
    """One answer to one request."""

    request: int
    prompt: int  # tokens
    limit: int  # the length at which it ends
    keys: list[int] = field(default_factory=list)  # of its leading full pages, as far as they are known
    draft_tokens: int = 0
    forks: list["Sequence"] = field(default_factory=list)  # further samples, which share its prompt

    length: int = 0  # tokens that are known: the prompt, and those sampled
    computed: int = 0  # those whose keys and values are stored
    reused: int | None = None  # prompt tokens that the prefix cache held, once it has been admitted
    tables: list[list[int]] = field(default_factory=list)  # one for each group of layers; -1 before a window
    dropped: list[int] = field(default_factory=list)  # leading entries of each table that are -1
    room: int = 0  # it may store this many tokens without asking the pool
    published: int = 0  # leading pages whose keys the pool has been told
    cacheable: int = 0  # leading pages that stay cached even past `keys`, though nobody will ask for those
    stride: int = 0  # the most tokens in one step
    plain: bool = False  # its next step is one token, with no draft

    def __post_init__(self) -> None:
        self.length = self.prompt


@dataclass(slots=True, eq=False)
class Chunk:
    """Part of a prompt, or one token with a draft after it."""

    sequence: Sequence
    tokens: int  # the draft included
    drafts: int = 0
    accepted: int = 0  # of the draft. Whoever runs the step sets this

    @property
    def end(self) -> int:
        return self.sequence.computed + self.tokens

    @property
    def sampled(self) -> int:
        """Last positions whose logits are needed."""
        return self.drafts + (self.end >= self.sequence.length)


@dataclass(slots=True, eq=False)
class Batch:
    """What one step computes."""

    decodes: list[Sequence]  # one new token each; most of a replay is these, so they get no Chunk
    chunks: list[Chunk]
    copies: list[tuple[int, int]]  # (source, target) pages, to copy before anything is written
    admitted: list[Sequence]
    preempted: list[Sequence]
    steps: int = 1  # it stands for this many steps in a row; see `Scheduler.repeat`

    def everything(self) -> list[Chunk]:
        """A Chunk for each of its sequences, decodes included."""
        return [*(Chunk(sequence, 1) for sequence in self.decodes), *self.chunks]
