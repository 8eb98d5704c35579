"""How a test describes one job of torchtitan's."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    family: str = "llama3"
    recipe: str = "llama3_debugmodel"
    options: dict = field(default_factory=dict)
    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    schedule: str = "1F1B"
    layers: int | None = 2  # the first few of the model's, or None for all
    steps: int = 4
    rows: int = 2
    length: int = 32
    # So long that each row is one document, unless a case says otherwise.
    words_in_a_document: int = 20_000
    # Whether the script has the one line. If not, `otel-train run` starts it.
    one_line: bool = True
    on_cpu: bool = True
    # What compiles the functions that torchtitan compiles by default. None is far quicker.
    backend: str | None = None
    text_only: bool = False
    validates: bool = False
    checkpoints: str | None = None  # torchtitan's async_mode
    data_seconds: float = 0
    save_seconds: float = 0

    @property
    def ranks(self):
        return self.dp * self.tp * self.pp * self.cp

    @property
    def microbatches(self):
        return 1 if self.pp == 1 else 2 * self.pp
