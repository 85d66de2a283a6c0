"""Another tool's settings in Iris's terms. They come from an image, so they are untrusted."""

from dataclasses import dataclass, field
from typing import Any

from iris_cli.errors import UsageError
from iris_cli.request import MAX_LORAS, SETTINGS, Verbatim
from iris_cli.settings import Number, plain

SCALE = Number(-100, 100)
OWN_SCHEDULES = ("automatic", "simple", "discrete")  # even steps under the model's shift, which is Iris's default
NOISY_SAMPLERS = ("euler-a", "er-sde")


@dataclass
class Imported:
    tool: str
    settings: dict[str, Any] = field(default_factory=dict)  # fields of a request
    model: str | None = None  # its name there
    loras: list[tuple[str, float]] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    def take(self, name: str, value: object, title: str | None = None) -> bool:
        """A value that Iris doesn't accept is listed under the tool's own title for it."""
        if value is None:
            return False
        try:
            read = SETTINGS[name].read(name, value)
        except UsageError:
            read = None
        if read is None or (name, read) in (("seed", -1), ("guidance", 0)):  # here those leave the choice open
            self.skip(title or name.replace("_", " "), value)
            return False
        self.settings[name] = Verbatim(read.encode(errors="replace").decode()) if name.endswith("prompt") else read
        return True

    def take_size(self, width: object, height: object) -> None:
        sides = Imported(self.tool)
        if sides.take("width", width) and sides.take("height", height):
            self.settings |= sides.settings
        else:
            self.skip("size", f"{width}x{height}")

    def take_schedule(self, name: object, title: str) -> None:
        if name is not None and plain(str(name)) not in OWN_SCHEDULES:
            self.take("schedule", "sigmoid" if plain(str(name)) == "flux2" else name, title)

    def take_lora(self, name: object, scale: Any) -> None:
        try:
            if (
                isinstance(name, str)
                and name.strip()
                and len(self.loras) < MAX_LORAS
                and SCALE.accepts(scale := float(scale))
            ):
                self.loras += [(name.strip(), scale)] * bool(scale)
                return
        except (TypeError, ValueError, OverflowError):
            pass
        self.skip("LoRA", f"{name}:{scale}")

    def skip(self, title: str, value: object = "") -> None:
        self.unused.append(f"{title[:60]} {str(value)[:60]}".strip())

    def settled(self) -> "Imported":
        """Less what Iris would refuse in combination."""
        settings = self.settings
        if "sigmas" in settings:
            settings.pop("steps", None)
        for name in [each for each in ("sigmas", "schedule", "shift") if each in settings][1:]:
            del settings[name]
        if settings.get("guidance", 1) == 1 and settings.pop("negative_prompt", None):
            self.skip("the negative prompt, which does nothing without guidance")
        if settings.get("sampler") in NOISY_SAMPLERS and self.tool != "Iris":
            self.skip(f"the noise that {self.tool} adds at each step")
        return self
