"""What a notebook shows, in a real browser."""

import pytest

import shardpipes as sp
from browser import chromium_page
from support import encoded, film, noise_image, samples, sound, tone, write_tar

MARKUP = "<b id='injected'>\"&amp;<img src=x onerror=window.ran=1>"
AXES = ("x", "width"), ("y", "height")


@pytest.fixture(scope="module")
def show():
    with chromium_page() as page:

        def show(value, colours=""):
            page.set_content(f"<body style='{colours}'>{value._repr_html_()}</body>")
            assert page.locator("#injected").count() == 0
            assert page.evaluate("window.ran") is None
            return page

        yield show


@pytest.fixture
def marked(tmp_path):
    """Markup in the shard's name, the key, a field's name and the caption."""
    fields = {"jpg": encoded(noise_image(0)), "txt": MARKUP.encode(), "<i id=injected>": MARKUP.encode()}
    members = [(f"{MARKUP[:23]}.{field}", data) for field, data in fields.items()]
    return samples([write_tar(tmp_path / "<b id=injected>.tar", members)])


@pytest.mark.parametrize("colour", ["rgb(20, 20, 20)", "rgb(230, 230, 230)"])
def test_the_graph_shows_its_stages_in_the_themes_colour(show, marked, colour):
    page = show(marked.zip(marked.decode()).to_tuple(MARKUP[:17], "txt").batch(4), f"color:{colour}")
    texts = page.locator("svg text").all_text_contents()
    assert {"decode()", "zip()", "batch(4)", "planner", "workers"} <= set(texts)
    assert any("<b id=injected>.tar" in text for text in texts)
    assert page.locator("svg text").first.evaluate("text => getComputedStyle(text).fill") == colour
    boxes = [part.bounding_box() for part in page.locator("svg text").all()]
    for call, place in zip(boxes[::2], boxes[1::2], strict=True):
        assert call["x"] + call["width"] < place["x"]


@pytest.mark.parametrize("form", [None, "pil", "rgb", "torchrgb8"])
def test_the_gallery_shows_pictures_and_keeps_text_as_text(show, marked, form):
    page = show(marked.decode(form).peek())
    assert page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)") == [40]
    for text in (f"txt {MARKUP}", f"__key__ {MARKUP[:23]}", "<i id=injected>"):
        assert text in page.inner_text("body")


def test_a_batch_is_a_grid(show, pictures):
    page = show(sp.graph("image_classification", pictures, batch_size=4, image_size=16).peek())
    assert "uint8 4×3×16×16" in page.inner_text("body")
    corners = [image.bounding_box() for image in page.locator("img").all()]
    assert (len({box["x"] for box in corners}), len({box["y"] for box in corners})) == (4, 1)


def test_sound_plays_and_video_shows_frames(show):
    pipe = sp.from_iterable([{"flac": sound(tone(440, 0.5)), "txt": MARKUP}])
    for shown in (pipe, pipe.decode_audio()):
        page = show(shown.peek())
        page.wait_for_function("document.querySelector('table audio').duration == 0.5")
        assert MARKUP in page.inner_text("table")
    assert show(sp.from_iterable([{"mp4": film(9)}]).decode_video(3).peek()).locator("img").count() == 3


def test_the_profile_shows_stages_and_advice(show):
    def named(item):
        return item

    named.__name__ = MARKUP
    page = show(sp.from_iterable(range(9)).map(named).profile())
    assert f"map({MARKUP})" in page.locator("tbody td").all_text_contents()
    assert "is the bottleneck" in page.inner_text("body")


def test_a_dry_run_shows_ranks_and_a_plot(show, pictures):
    page = show(sp.graph("image_classification", pictures, batch_size=4).dry_run(2))
    assert page.locator("tbody td").all_text_contents() == ["0 to 1", "15", "4", "0", "0"]
    assert page.locator("svg g rect").count() == 30


def test_the_plan_is_a_picture_whose_notes_stay_within_their_boxes(show, marked):
    def named(item):
        return item

    named.__name__ = MARKUP
    pipe = marked.sharding_filter().zip(marked).map(named, on_error="skip").batch(2)
    page = show(pipe.explain(sp.MultiProcessingReadingService(1)))
    texts = page.locator("svg text").all_text_contents()
    fused = f"map({MARKUP})"
    assert {fused, "planner", "workers", "trainer", "Fast path: vectorised header scan."} <= set(texts)
    assert "its input number 2 is not split" in page.inner_text("body")
    boxes = [rect.bounding_box() for rect in page.locator("svg rect").all()]
    for text in (one.bounding_box() for one in page.locator("svg text").all()):
        assert any(
            all(box[at] <= text[at] and text[at] + text[size] <= box[at] + box[size] for at, size in AXES)
            for box in boxes
        )
