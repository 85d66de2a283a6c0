"""FLUX.3 Image Klein: its models on the hub, its maker's recipe, and how its files are recognised."""

from iris_cli.models.families.family import Family, HubModel, Recipe
from iris_cli.models.loading.network_kind import NetworkKind, Shapes, Values
from iris_cli.models.text.qwen3_file import QWEN3
from iris_cli.models.vae.flux_file import FLUX_VAE

REPO, LICENSE = "black-forest-labs/flux-3-image-klein", "FLUX Kommunity, gated"
TARGET_TIME = "target_timestep_embedder.linear_1"


def _config(shapes: Shapes, known: Values) -> Values:
    return known | {"flow_map": f"{TARGET_TIME}.weight" in shapes.tensors}


FAMILY = Family(
    title="FLUX.3",
    model_class=f"{__name__}.model:Flux3",
    pipelines=("Flux3ModularPipeline", "Flux3DistilledModularPipeline"),
    hub={
        "flux3-klein": HubModel(REPO, 20.2, LICENSE, "FLUX.3 Image Klein, 16 steps; needs long captions", True),
        "flux3-klein-base": HubModel(f"{REPO}-base", 20.2, LICENSE, "undistilled, 50 guided steps", False),
    },
    distilled=Recipe(steps=16, guidance=1.0, shift=16.0),
    base=Recipe(steps=50, guidance=4.0, shift=16.0),
    transformer=NetworkKind(
        "FLUX.3 transformer", "transformer", ("early_stream_modulations.txt.linear.weight",), _config
    ),
    text_encoder=QWEN3,
    vae=FLUX_VAE,
    flow_map_module=TARGET_TIME,
    needs_folder=True,
    max_references=10,
)
