"""AUTOMATIC1111's `parameters` text, which Forge and stable-diffusion.cpp write too, and Civitai reads.

It is the prompt, then perhaps `Negative prompt: ...`, and last a line of `Key: value` pairs that begins with `Steps`.
"""

import json
import re
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from iris_cli import tags
from iris_cli.images.imported import Imported
from iris_cli.request import MAX_PROMPT, SAMPLER

SAMPLER_TITLES = {"euler-a": "Euler a", "dpmpp-2m": "DPM++ 2M", "res-multistep": "Res Multistep", "er-sde": "ER SDE"}
NEGATIVE = "Negative prompt:"
MAX_TEXT, MAX_FIELDS = 4 * MAX_PROMPT, 200
FIELD = re.compile(r"([^:,]{1,80}+): *+([^,]*)")
WEIGHT = re.compile(r"\([^()]{1,200}?(?:(?<!\d): ?-?\d+|: ?-?\d*\.\d+) ?\)")  # but not "(16:9)"
DIRECT = {"Steps": "steps", "CFG scale": "guidance", "Seed": "seed", "Shift": "shift", "Custom Sigmas": "sigmas"}
# They say what made the image, or what has no effect on the models that Iris runs.
IGNORED = re.compile(r"Version|User|Guidance|Eta|Emphasis|VAE|TE|Module \d+|.*[Hh]ash(es)?|Civitai .*|Created Date")


def write(record: dict[str, Any]) -> str:
    settings, files = record["settings"], record.get("files", ())
    loras = [(_lora_name(each["name"]), each) for each in files if each["part"] == "lora"]
    hashes = ", ".join(f"{name}: {each['hash']}" for name, each in loras if each.get("hash"))
    model = next((each["name"] for each in files if each["part"] == "transformer"), record["model"])
    upscale = settings["upscale"]
    details = {
        "Steps": settings["steps"],
        "Sampler": SAMPLER_TITLES.get(settings["sampler"], settings["sampler"].capitalize()),
        "Schedule type": settings["schedule"] and settings["schedule"].capitalize(),
        "CFG scale": f"{settings['guidance']:g}",
        "Seed": settings["seed"],
        "Size": f"{settings['width']}x{settings['height']}",
        "Model": re.sub(r"[^\w./ -]", "_", model),
        "Shift": settings["shift"],
        "Variation seed": settings["variation_seed"],
        "Variation seed strength": settings["variation"],
        "Denoising strength": settings["upscale_strength"] if upscale else settings["strength"],
        "Mask blur": settings["mask_blur"],
        "Hires upscale": upscale,
        "RNG": "CPU" if settings["rng"] == "torch" else None,
        "Tiling": (settings["circular_x"] and settings["circular_y"]) or None,
        "Lora hashes": f'"{hashes}"' if hashes else None,
        "Version": f"Iris {record['iris']}",
    }
    lines = [_guarded(settings["prompt"]) + "".join(f" <lora:{name}:{each['scale']:g}>" for name, each in loras)]
    lines += [f"{NEGATIVE} {_guarded(settings['negative_prompt'])}"] * bool(settings["negative_prompt"])
    return "\n".join([*lines, ", ".join(f"{key}: {value}" for key, value in details.items() if value is not None)])


def _lora_name(file: str) -> str:
    return re.sub(r'[:,"<>\\\x00-\x1f\ud800-\udfff]', "_", PurePath(file).stem)


def _guarded(prompt: str) -> str:
    """Readers find the text's parts by a few words. With a no-break space, a prompt's own words look the same."""
    text = re.sub(r"\r\n?", "\n", prompt).replace("\0", " ").replace(NEGATIVE, NEGATIVE.replace(" ", "\xa0"))
    return re.sub(r"(?m)^(Steps|Template|Negative Template): ", "\\1:\xa0", text)


def split(text: str) -> dict[str, str]:
    """The text's fields by their keys, with the prompts as `Prompt` and `Negative prompt`."""
    lines, fields = text[:MAX_TEXT].replace("\r\n", "\n").rstrip().split("\n"), {}
    last = max((at for at, line in enumerate(lines) if line.startswith("Steps: ")), default=len(lines) - 1)
    if len(found := _fields(lines[last])) >= 3 or lines[last].startswith("Steps: "):
        lines, fields = lines[:last], found
    start = next((at for at, line in enumerate(lines) if line.lstrip().startswith(NEGATIVE)), len(lines))
    prompt, negative = ("\n".join(part).strip() for part in (lines[:start], lines[start:]))
    return fields | {"Prompt": prompt, "Negative prompt": negative.removeprefix(NEGATIVE).strip()}


def _fields(line: str) -> dict[str, str]:
    """A value with a comma in it is in JSON's quotes or brackets."""
    fields, at = {}, 0
    for _ in range(MAX_FIELDS):
        if not (found := FIELD.search(line, at)):
            break
        value, at = found[2].strip(), found.end()
        if value.startswith(('"', "[", "{")):
            with suppress(ValueError, RecursionError):
                decoded, at = json.JSONDecoder(strict=False).raw_decode(line, found.start(2))
                value = decoded if isinstance(decoded, str) else line[found.start(2) : at]
        fields[found[1].strip()] = value
    return fields


def read(text: str) -> Imported | None:
    """None if the text has no settings."""
    fields = {key: value for key, value in split(text).items() if value}
    if "Steps" not in fields:
        return None
    found = Imported(_tool(fields))
    _read_prompt(found, fields.pop("Prompt", ""))
    found.take("negative_prompt", fields.pop("Negative prompt", None))
    for key, name in DIRECT.items():
        found.take(name, fields.pop(key, None), key)
    if "Size" in fields:
        found.take_size(*fields.pop("Size").partition("x")[::2])
    found.model = fields.pop("Unet", fields.pop("Model", None))
    _read_sampler(found, fields.pop("Sampler", "euler"))
    found.take_schedule(fields.pop("Schedule type", None), "Schedule type")
    _read_noise(found, fields)
    if fields.pop("Tiling", "False") == "True":
        found.settings |= {"circular_x": True, "circular_y": True}
    factor = "Hires scale" if "Hires scale" in fields else "Hires upscale"  # stable-diffusion.cpp's, and the others'
    if found.take("upscale", fields.pop(factor, None), factor):
        found.take("upscale_strength", fields.pop("Denoising strength", None), "Denoising strength")
    _read_sdcpp(found, fields.pop("SDCPP", "{}"))
    for key, value in fields.items():
        if not IGNORED.fullmatch(key):
            found.skip(key, value)
    return found.settled()


def _tool(fields: dict[str, str]) -> str:
    version = fields.get("Version", "")
    named = (tool for tool in ("Iris", "stable-diffusion.cpp", "ComfyUI") if version.startswith(tool))
    return next(named, "Forge" if re.match(r"f\d|neo|classic", version) else "AUTOMATIC1111")


def _read_prompt(found: Imported, prompt: str) -> None:
    """A tag is `<lora:NAME:SCALE>`. With two scales the first is the text encoder's, and either may be named."""
    for tag in tags.find(prompt)[:MAX_FIELDS]:
        name, *scales = tag[2].split(":")
        named = dict(each.split("=", 1) for each in scales if "=" in each)
        given = [each for each in scales if "=" not in each][:2]
        if tag[1].lower() == "hypernet":
            found.skip("hypernetwork", name)
        else:
            found.take_lora(name, named.get("unet", given[-1] if given else named.get("te", 1)))
    found.take("prompt", tags.without(prompt))


def _read_sampler(found: Imported, text: str) -> None:
    """Older versions, and stable-diffusion.cpp, put the schedule after it: `DPM++ 2M Karras`."""
    sampler, _, schedule = text.rpartition(" ")
    if SAMPLER.accepts(SAMPLER.parse(sampler)) and (
        schedule in ("Karras", "Exponential") or found.tool == "stable-diffusion.cpp"
    ):
        found.take_schedule(schedule, "Schedule type")
        text = sampler
    found.take("sampler", text, "Sampler")


def _read_noise(found: Imported, fields: dict[str, str]) -> None:
    """`CPU` is torch's generator. AUTOMATIC1111 names none for its default, the GPU's."""
    rng = fields.pop("RNG", {"Iris": "iris", "ComfyUI": "CPU"}.get(found.tool, "GPU"))
    if rng.lower() in ("cpu", "iris"):
        found.take("rng", "torch" if rng.lower() == "cpu" else "iris")
    else:
        found.skip("RNG", f"{rng} (the seed gives other noise here)")
    if found.take("variation", fields.pop("Variation seed strength", None), "Variation seed strength"):
        found.take("variation_seed", fields.pop("Variation seed", None), "Variation seed")


def _read_sdcpp(found: Imported, text: str) -> None:
    """stable-diffusion.cpp ends with JSON. Only that has the shift, and LoRAs that no tag asked for."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        details = json.loads(text)
        found.take("shift", details["sampling"].get("flow_shift") or None)
        for each in () if found.loras else details.get("loras", ())[:MAX_FIELDS]:
            found.take_lora(each["name"], each["multiplier"])


def weighting_notice(prompt: str) -> str | None:
    found = WEIGHT.search(prompt)
    return found and f"this model reads {found[0][:60]!r} as plain text, not as a weight; stress it in words"
