"""The graph that ComfyUI saves in an image as `prompt`.

It is JSON: each node has a `class_type` and `inputs`, and an input is a value or a link, `[node's id, output]`.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from iris_cli.images.imported import Imported

MAX_NODES = 5000
SAMPLERS = ("KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced")
CONSTANTS = ("value", "text", "string", "seed")  # the only input of a node that merely holds a value
LORA_LOADERS = ("LoraLoader", "LoraLoaderModelOnly")
SHIFTS = ("ModelSamplingAuraFlow", "ModelSamplingSD3")
TEXTS = ("text", "prompt", "t5xxl", "text_g", "user_prompt")  # what text encoders call their prompt
# Nodes whose settings are taken, or that do what Iris does anyway. Any other is listed as unused.
KNOWN = {*LORA_LOADERS, *SHIFTS, "CLIPTextEncode", "ConditioningZeroOut", "CFGGuider", "BasicGuider", "RandomNoise"}
KNOWN |= {"KSamplerSelect", "BasicScheduler", "Flux2Scheduler", "ManualSigmas", "StringConcatenate"}
KNOWN |= {"EmptyLatentImage", "EmptySD3LatentImage", "EmptyFlux2LatentImage", "VAEDecode", "VAEDecodeTiled"}
KNOWN |= {"CheckpointLoaderSimple", "UNETLoader", "UnetLoaderGGUF", "CLIPLoader", "CLIPLoaderGGUF", "VAELoader"}


@dataclass(frozen=True, eq=False)
class Node:
    kind: str
    inputs: dict[str, Any]


NOTHING = Node("", {})


class Graph:
    def __init__(self, content: dict[str, Any]) -> None:
        self.nodes = {
            key: Node(each["class_type"], each["inputs"])
            for key, each in content.items()
            if isinstance(each, dict) and isinstance(each.get("class_type"), str)
            if isinstance(each.get("inputs"), dict)
        }

    def _linked(self, link: object) -> Node:
        return self.nodes.get(str(link[0]), NOTHING) if isinstance(link, list) and len(link) == 2 else NOTHING

    def source(self, node: Node, *names: str) -> Node:
        """The node that feeds the first of those inputs that it has, past any switches."""
        node = self._linked(next((node.inputs[name] for name in names if name in node.inputs), None))
        for _ in range(20):
            if node.kind != "ComfySwitchNode":
                break
            switch = self._linked(on := node.inputs.get("switch")).inputs.get("value", on)
            node = self._linked(node.inputs.get("on_true" if switch is True else "on_false"))
        return node

    def value(self, node: Node, name: str, depth: int = 4) -> Any:
        """An input's value. None if it has none, or if only running the graph would tell."""
        if not isinstance(given := node.inputs.get(name), list):
            return given
        if depth and is_constant(source := self.source(node, name)):
            return self.value(source, next(iter(source.inputs)), depth - 1)
        if depth and source.kind == "StringConcatenate":
            parts = [self.value(source, each, depth - 1) for each in ("string_a", "delimiter", "string_b")]
            return "".join(parts) if all(isinstance(part, str) and len(part) < 10**5 for part in parts) else None
        return None

    def chain(self, node: Node, *names: str) -> Iterator[Node]:
        """What feeds one of those inputs, and what feeds that in the same way."""
        seen = {NOTHING}
        while (node := self.source(node, *names)) not in seen:
            seen.add(node)
            yield node

    def upstream(self, start: Node) -> list[Node]:
        """Every node that it depends on, the nearest first."""
        found, seen = [start], {start, NOTHING}
        for node in found:
            for name in node.inputs:
                if (source := self.source(node, name)) not in seen:
                    seen.add(source)
                    found.append(source)
        return found[1:]


def is_constant(node: Node) -> bool:
    return len(node.inputs) == 1 and next(iter(node.inputs)) in CONSTANTS


def read(text: str, file_name: str, size: tuple[int, int]) -> Imported | None:
    """None if the text is no graph with one of the standard samplers. `size` is the image's own."""
    try:
        content = json.loads(text)
        return (
            _read(Graph(content), file_name, size) if isinstance(content, dict) and len(content) <= MAX_NODES else None
        )
    except (ValueError, RecursionError):
        return None


def _read(graph: Graph, file_name: str, size: tuple[int, int]) -> Imported | None:
    found = Imported("ComfyUI", {"rng": "torch"})
    nodes = _nodes_of_image(graph, file_name, found)
    if not (samplers := [node for node in nodes if node.kind in SAMPLERS]):
        return None
    sampler = samplers[-1]  # the first pass
    _read_sampling(graph, sampler, found)
    _read_size(graph, graph.source(sampler, "latent_image"), size, found)
    guider = graph.source(sampler, "guider") if "guider" in sampler.inputs else sampler
    _read_guider(graph, guider, found)
    _read_model(graph, guider, found)
    others = (node for node in nodes if node is not sampler and node.kind not in KNOWN and not is_constant(node))
    for kind in dict.fromkeys(node.kind for node in others):
        found.skip("a further" if kind in SAMPLERS else "the node", kind)
    return found.settled()


def _nodes_of_image(graph: Graph, file_name: str, found: Imported) -> list[Node]:
    """A graph may save several images, and gives each the whole graph. Only the file's name tells them apart."""
    savers = [node for node in graph.nodes.values() if "filename_prefix" in node.inputs or node.kind == "PreviewImage"]

    def rank(node: Node) -> tuple[int, bool]:
        prefix = str(graph.value(node, "filename_prefix")).replace("\\", "/").rpartition("/")[2]
        return len(prefix) * file_name.startswith(prefix), node.kind != "PreviewImage"

    if not savers:
        return [node for node in graph.nodes.values() if node.kind in SAMPLERS][-1:]
    best = max(map(rank, savers))
    saver, *others = (node for node in savers if rank(node) == best)
    if any(graph.source(other, "images") is not graph.source(saver, "images") for other in others):
        found.skip("the graph's other outputs, of which this may be one")
    return graph.upstream(saver)


def _read_sampling(graph: Graph, sampler: Node, found: Imported) -> None:
    """KSampler has all the settings itself. The custom samplers take them from a node each."""
    parts = [sampler, *(graph.source(sampler, name) for name in ("noise", "sampler", "sigmas"))]

    def value(*names: str) -> Any:
        for node, name in ((node, name) for name in names for node in parts if name in node.inputs):
            if (given := graph.value(node, name)) is None:
                found.skip(f"the computed {name}")
            return given
        return None

    found.take("seed", value("seed", "noise_seed"))
    found.take("steps", value("steps"))
    found.take("sampler", value("sampler_name"))
    found.take_schedule("flux2" if parts[-1].kind == "Flux2Scheduler" else value("scheduler"), "scheduler")
    if parts[-1].kind == "ManualSigmas":
        found.take("sigmas", graph.value(parts[-1], "sigmas"))
    for name, usual in (("denoise", (1,)), ("start_at_step", (0,)), ("add_noise", ("enable", True))):
        if (given := value(name)) not in (None, *usual):
            found.skip(name, given)
    if isinstance(end := value("end_at_step"), int) and end < found.settings.get("steps", 0):
        found.skip("end_at_step", end)


def _read_size(graph: Graph, latent: Node, own: tuple[int, int], found: Imported) -> None:
    sides = [graph.value(latent, side) for side in ("width", "height")]
    found.take_size(*(own if None in sides else sides))
    if (count := graph.value(latent, "batch_size")) not in (None, 1):
        found.skip("batch_size", f"{count} (the seed gives the first image's noise)")


def _read_guider(graph: Graph, guider: Node, found: Imported) -> None:
    found.take("guidance", graph.value(guider, "cfg") if "cfg" in guider.inputs else 1.0, "cfg")
    guided = found.settings.get("guidance", 1) != 1
    for name, side in (("prompt", "positive"), ("negative_prompt", "negative")):
        for node in graph.chain(guider, side, "conditioning"):
            if node.kind == "ConditioningZeroOut":
                found.unused += ["the node ConditioningZeroOut"] * guided
                break
            if key := next((key for key in TEXTS if key in node.inputs), None):
                if not found.take(name, text := graph.value(node, key)) and text is None:
                    found.skip(f"the computed {side} prompt")
                break


def _read_model(graph: Graph, guider: Node, found: Imported) -> None:
    for node in reversed(list(graph.chain(guider, "model"))):
        if node.kind in LORA_LOADERS:
            found.take_lora(graph.value(node, "lora_name"), graph.value(node, "strength_model"))
        elif node.kind in SHIFTS:
            found.take("shift", graph.value(node, "shift"))
        elif isinstance(name := graph.value(node, "unet_name") or graph.value(node, "ckpt_name"), str):
            found.model = name
