"""AUTOMATIC1111's API, through the webuiapi client and with what front ends send."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import webuiapi
from helpers import JSON, photo
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from served import Served, picture, png, same, until

from iris_cli import IrisError, Request
from iris_cli.jobs.wire import unpack
from iris_cli.model_settings import ModelSettings
from iris_cli.server import a1111_fields

QUICK = {"prompt": "a cat", "seed": 1, "steps": 1, "width": 64, "height": 64}
ENDLESS = QUICK | {"steps": 256, "width": 256, "height": 256, "n_iter": 100}
BASIC = {"Authorization": "Basic " + base64.b64encode(b"iris:sesame").decode()}
GREY = base64.b64encode(png(Image.new("L", (64, 64), 128))).decode()


@pytest.fixture(scope="module")
def served(small, exact):
    with closing(Served(ModelSettings(str(small), backend="cpu", dtype="f32"), "sesame")) as running:
        yield running


@pytest.fixture(scope="module")
def api(served):
    client = webuiapi.WebUIApi("127.0.0.1", served.port, sampler="Euler", username="me", password="sesame")
    with client.session:
        yield client


def equal(image, result):
    return np.array_equal(image, result.image)


def test_txt2img_at_the_clients_defaults(api, exact):
    made = api.txt2img(**QUICK, batch_size=2, negative_prompt="ugly", sampler_name="Euler a")
    for seed, image in zip((1, 2), made.images, strict=True):
        assert equal(image, exact.generate(Request(**QUICK | {"seed": seed}, sampler="euler-a")))
    cfg, negative = made.info["notices"]
    assert "cfg_scale 7 is replaced by 1" in cfg and "negative prompt is left out" in negative
    assert (made.info["all_seeds"], made.info["cfg_scale"], made.info["sampler_name"]) == ([1, 2], 1, "Euler a")
    assert api.txt2img(**QUICK, cfg_scale=1, send_images=False).info["notices"] == []
    read = api.png_info(made.image)
    assert (read.info, read.parameters["Seed"]) == (made.info["infotexts"][0], "1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("theirs", "ours", "noted"),
    [
        ({"tiling": True, "scheduler": "Linear"}, {"circular": True, "schedule": "linear"}, []),
        ({"subseed": 5, "subseed_strength": 0.5}, {"variation_seed": 5, "variation": 0.5}, []),
        ({"sampler_name": "DPM++ 2M Karras"}, {"sampler": "dpmpp-2m"}, ["Karras"]),
        ({"sampler_name": "UniPC", "restore_faces": True}, {}, ["UniPC", "restore_faces"]),
        ({"override_settings": {"CLIP_stop_at_last_layers": 2}}, {}, ["CLIP_stop"]),
        ({"alwayson_scripts": {"ControlNet": {"args": [{"enabled": False}]}, "Roop": {"args": []}}}, {}, []),
        ({"enable_hr": True, "hr_scale": 1.5}, {"upscale": 1.5, "upscale_strength": 0.7}, ["Latent"]),
        (
            {"enable_hr": True, "hr_resize_x": 80, "hr_upscaler": "Lanczos", "hr_prompt": "a dog"},
            {"upscale": 1.25, "upscale_strength": 0.7},
            ["hr_prompt"],
        ),
    ],
    ids=lambda value: " ".join(value)[:30],
)
def test_a_field_has_its_effect_or_a_notice(api, exact, theirs, ours, noted):
    made = api.txt2img(**QUICK, cfg_scale=1, **{"alwayson_scripts": {}} | theirs)
    assert equal(made.image, exact.generate(Request(**QUICK, **ours)))
    assert len(made.info["notices"]) == len(noted)
    assert all(word in notice for word, notice in zip(noted, made.info["notices"], strict=True))


@pytest.mark.slow
def test_guidance_where_the_model_takes_it(served, exact):
    for theirs, ours in (({"base": True}, {"base": True, "guidance": 3}), ({"guidance": 2}, {"guidance": 2})):
        body = QUICK | {"cfg_scale": 3, "negative_prompt": "a dog"} | theirs
        (image,) = served.json("/sdapi/v1/txt2img", body, **BASIC)["images"]
        assert same(image, exact.generate(Request(**QUICK, negative_prompt="a dog", **ours)))


def test_img2img(api, exact):
    start, wide = photo(64, 64), photo(96, 64, 1)
    made = api.img2img([start, wide], batch_size=2, denoising_strength=0.5, **QUICK)
    assert equal(made.images[0], exact.generate(Request(**QUICK, init=start, strength=0.5)))
    squeezed = wide.resize((64, 64), Image.Resampling.LANCZOS)
    assert equal(made.images[1], exact.generate(Request(**QUICK | {"seed": 2}, init=squeezed, strength=0.5)))
    assert equal(api.img2img([wide], resize_mode=1, **QUICK).image, exact.generate(Request(**QUICK, init=wide)))


def test_inpainting(api, exact):
    start, mask = photo(96, 80), Image.new("L", (96, 80))
    mask.paste(255, (10, 10, 40, 40))
    strokes = Image.merge("RGBA", [Image.new("L", mask.size)] * 3 + [mask])  # black, on an empty layer
    ours = {"prompt": "a cat", "seed": 1, "steps": 1, "init": start, "mask": mask, "strength": 0.75}
    made = api.img2img([start], mask_image=strokes, inpaint_full_res_padding=8, **QUICK)
    assert equal(made.image, exact.generate(Request(**ours, mask_blur=4, mask_crop=8)))
    assert any("inpainting_fill" in notice for notice in made.info["notices"])
    whole = {"inpaint_full_res": False, "inpainting_mask_invert": 1, "mask_blur": 0, "width": 96, "height": 80}
    made = api.img2img([start], mask_image=mask, **QUICK | whole)
    assert equal(made.image, exact.generate(Request(**ours, mask_invert=True)))


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("txt2img", {"alwayson_scripts": {"controlnet": {"args": [{"image": GREY}]}}}, "controlnet"),
        ("txt2img", {"alwayson_scripts": {"reactor": {"args": [GREY, True]}}}, "reactor"),
        ("txt2img", {"script_name": "x/y/z plot"}, "script_name"),
        ("txt2img", {"init_images": [GREY]}, "img2img"),
        ("txt2img", {"batch_size": 20, "n_iter": 20}, "at most 100"),
        ("txt2img", {"cfg_scale": "high"}, "cfg_scale must be"),
        ("img2img", {}, "init_images"),
        ("img2img", {"init_images": ["x.png"]}, "opens no file"),
        ("png-info", {"image": "http://page.test/x.png"}, "opens no file or URL"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_refused(served, route, fields, words):
    status, (reply,) = served.ask(f"/sdapi/v1/{route}", QUICK | fields, **BASIC)
    assert (status, words in reply["detail"]) == (400, True)


@pytest.mark.slow
def test_progress_skip_and_interrupt(api, served):
    def progress():
        return served.json("/sdapi/v1/progress", **BASIC)

    with ThreadPoolExecutor(1) as client:
        asked = client.submit(served.json, "/sdapi/v1/txt2img", ENDLESS, **BASIC)
        try:
            assert picture(until(lambda: progress()["current_image"])).size == (256, 256)
            now = served.json("/sdapi/v1/progress?skip_current_image=true", **BASIC)
            assert (0 < now["progress"] < 1, now["current_image"], now["state"]["sampling_steps"]) == (True, None, 256)
            api.skip()
            until(lambda: progress()["state"]["job_no"])
        finally:
            api.interrupt()
        assert "interrupted" in json.loads(asked.result()["info"])["notices"][-1]
    served.settle()
    assert (progress()["progress"], progress()["state"]["job_count"]) == (0, 0)


@pytest.mark.slow
def test_interrupt_spares_the_other_apis(api, served):
    with served.open("/iris/generate", QUICK | {"steps": 20}, **BASIC) as response:
        api.interrupt()
        assert json.loads(response.readlines()[-1])["event"] == "image"


def test_the_lists(api):
    assert api.util_get_model_names() == [api.util_get_current_model()] == ["small"]
    for name in api.util_get_sampler_names():
        assert not a1111_fields.read({"sampler_name": name}, False).notices
    for name in api.util_get_scheduler_names():
        assert not a1111_fields.read({"scheduler": name}, False).notices
    assert api.get_loras() == api.get_sd_vae() == api.get_prompt_styles() == api.get_hypernetworks() == []


def test_sillytavern(served):
    """What version 1.19.0 asks on Connect, on choosing a model, and for a small image with its other defaults."""

    def get(name):
        return served.json(f"/sdapi/v1/{name}", **BASIC)

    options = get("options")
    assert (options["sd_model_checkpoint"], "forge_preset" in options) == ("small", False)
    assert [each["title"] for each in get("sd-models")] == ["small"]
    assert [get(name)[0]["name"] for name in ("samplers", "schedulers", "upscalers")] == ["Euler", "automatic", "None"]
    assert get("latent-upscale-modes") == get("sd-vae") == get("sd-modules") == []
    served.json("/sdapi/v1/options", {"sd_model_checkpoint": "small"}, **BASIC)
    assert (get("progress")["progress"], get("progress")["state"]["job_count"]) == (0, 0)
    body = json.loads("""{
        "prompt": "a cat", "negative_prompt": "lowres, blurry", "auth": "iris:sesame", "width": 64, "height": 64,
        "sampler_name": "DDIM", "scheduler": "normal", "steps": 20, "cfg_scale": 7, "restore_faces": false,
        "enable_hr": false, "hr_upscaler": "Latent", "hr_scale": 1, "hr_additional_modules": [],
        "denoising_strength": 0.7, "hr_second_pass_steps": 0, "override_settings": {"CLIP_stop_at_last_layers": 1},
        "override_settings_restore_afterwards": true, "clip_skip": 1, "save_images": true, "send_images": true,
        "do_not_save_grid": false, "do_not_save_samples": false
    }""")
    reply = served.json("/sdapi/v1/txt2img", body | {"url": served.url, "steps": 9}, **BASIC)
    info = json.loads(reply["info"])
    assert (
        f"Steps: 9, Sampler: Euler, CFG scale: 1, Seed: {info['seed']}"
        in picture(reply["images"][0]).info["parameters"]
    )
    for word, notice in zip(("DDIM", "cfg_scale", "negative", "made for 4 steps"), info["notices"], strict=True):
        assert word in notice
    assert "sesame" not in json.dumps(reply)
    face = {"alwayson_scripts": {"ADetailer": {"args": [True, True, {"ad_model": "face_yolov8n.pt"}]}}}
    assert "ADetailer is left out" in served.json("/sdapi/v1/txt2img", QUICK | face, **BASIC)["info"]
    assert served.ask("/sdapi/v1/interrupt", b"", **BASIC) == (200, [{}])


def test_open_webui(served, monkeypatch):
    """What version 0.12.4 asks on Verify, on Save and for a small image. With no key it sends an empty Basic header."""
    monkeypatch.setattr(served.middleware.access, "key", "")
    empty = {"authorization": "Basic "}
    options = served.json("/sdapi/v1/options", **empty)
    (model,) = served.json("/sdapi/v1/sd-models", **empty)
    assert model["title"] == model["model_name"] == options["sd_model_checkpoint"]
    assert served.json("/sdapi/v1/options", options | {"sd_model_checkpoint": ""}, **empty) == {"notices": []}
    body = {"prompt": "a cat", "batch_size": 1, "width": 64, "height": 64, "steps": 2}
    reply = served.json("/sdapi/v1/txt2img", body, **empty)
    assert Image.open(io.BytesIO(base64.b64decode(reply["images"][0]))).format == "PNG"
    assert json.loads(reply["info"])["steps"] == 2


NAMES = """alwayson_scripts override_settings batch_size sampler_name scheduler cfg_scale subseed subseed_strength
tiling enable_hr hr_scale hr_resize_x hr_prompt width init_images mask mask_blur resize_mode inpaint_full_res eta"""
VALUES = (
    JSON
    | st.sampled_from([GREY, [GREY]])
    | st.dictionaries(st.just("a"), JSON | st.dictionaries(st.just("args"), JSON))
)


@settings(max_examples=25)
@given(st.dictionaries(st.sampled_from(NAMES.split()), VALUES, max_size=4), st.booleans())
def test_any_body_gives_a_request_or_a_message(fields, img2img):
    try:
        order = a1111_fields.read({"init_images": [GREY] * img2img, "enable_hr": True} | fields, img2img)
        for files in a1111_fields.pictures(order) or [{}]:
            assert (unpack(order.wire_request | files).init is not None) == img2img
    except IrisError as error:
        assert str(error).isprintable()
