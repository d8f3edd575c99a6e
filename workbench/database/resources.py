"""How a build runs. None of these settings changes its result."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from workbench import launch, store
from workbench.errors import check_bool, check_int


@dataclass
class Resources:
    workers: int | None = None
    batch_size: int = 128
    device: str = "auto"
    nodes: launch.Nodes = field(default_factory=launch.Nodes)
    overwrite: bool = False

    def __post_init__(self) -> None:
        self.workers = None if self.workers is None else check_int("workers", self.workers)
        self.batch_size = check_int("batch_size", self.batch_size)
        self.device = launch.check_device(self.device)
        self.overwrite = check_bool("overwrite", self.overwrite)

    @property
    def leads(self) -> bool:
        """Whether this is node 0, which holds the locks and writes the manifests."""
        return self.nodes.rank == 0

    def build(self, out: Path, plan: store.Plan) -> AbstractContextManager[store.Build]:
        return store.build(out, plan, overwrite=self.overwrite, assist=not self.leads)
