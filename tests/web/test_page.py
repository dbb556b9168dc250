"""These tests drive the page in real browsers. Each is skipped if its browser is not installed."""

import json
import re
import shutil
import socket
import subprocess
from time import sleep
from urllib.parse import quote

import pytest
from helpers import NASTY, served
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import tssl
from tssl.datasets.table import read_table
from tssl.video.writer import write_video

expect.set_options(timeout=90_000)
PLAYING = "t => document.querySelector('.screen video')?.currentTime > t + 0.05"
# The top of long.avi grows brighter by 10 levels a second, so the picture says which second it is of.
CLOCK = """() => {
  const video = document.querySelector('.screen video');
  const context = new OffscreenCanvas(48, 48).getContext('2d');
  context.drawImage(video, 0, 0, 48, 48);
  return [video.currentTime, context.getImageData(20, 3, 1, 1).data[1] / 10];
}"""
# This plays from second 8, over the end of the first part, from second 1 again, and up to the end.
TOUR = f"""async () => {{
  const seen = [], video = () => document.querySelector('.screen video');
  const until = async (done) => {{ while (!done()) await new Promise((resolve) => setTimeout(resolve, 30)) }};
  for (const [second, then] of [[8, 17.6], [18.2, 1], [1, 23.5]]) {{
    await until(() => ({PLAYING})(second) && !video().seeking);
    seen.push(({CLOCK})());
    video().currentTime = then;
  }}
  await until(() => video().ended);
  return [seen, document.querySelectorAll('.error').length];
}}"""
FROM_SECOND_8 = "/?view=watch&play=long.avi&t=8"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return tmp_path_factory.mktemp("marks") / "marks.csv"


@pytest.fixture(scope="module")
def url(site, table):
    with served(site / "index", "--dataset", table) as (_, address):
        yield address


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which("chromium") or pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(chromium, url, table):
    """No test may raise an error in a script, or load anything from elsewhere."""
    table.unlink(missing_ok=True)
    table.with_name(".marks.csv.marked").unlink(missing_ok=True)
    with chromium.new_context(base_url=url) as context:
        context.on("request", lambda request: requests.append(request.url))
        context.on("weberror", lambda error: errors.append(error.error))
        requests, errors, page = [], [], context.new_page()
        page.requests = requests
        yield page
    assert not errors
    assert all(request.removeprefix("blob:").startswith((url, "file:", "data:")) for request in requests)


def check_tour(seen, errors):
    for (time, shown), least in zip(seen, (8, 18.2, 1), strict=True):
        assert least < time < least + 4
        assert shown == pytest.approx(time, abs=0.8)
    assert not errors


@pytest.mark.parametrize(("lacking", "used"), [("webm", "mp4"), ("mp4", "webm")])
def test_a_video_that_the_browser_cannot_decode_plays_and_seeks(page, lacking, used):
    page.add_init_script(f"MediaSource.isTypeSupported = (type) => !type.includes('{lacking}')")
    page.goto(FROM_SECOND_8)
    late = "new Promise((_, fail) => setTimeout(fail, 60000, 'it is stuck'))"
    check_tour(*page.evaluate(f"Promise.race([({TOUR})(), {late}])"))
    assert {request[-4:].strip("=") for request in page.requests if "/part?" in request} == {used}


def test_playback_in_firefox(url, tmp_path):
    """Playwright drives only its own build, so this speaks Marionette: JSON, after its length and a colon."""
    path = shutil.which("firefox-esr") or shutil.which("firefox") or pytest.skip("needs Firefox")
    (tmp_path / "user.js").write_text(
        'user_pref("marionette.port", 0); user_pref("network.dns.disabled", true);'
    )

    def receive():
        return json.loads(stream.read(int(b"".join(iter(lambda: stream.read(1), b":")))))

    def call(name, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{name}", parameters])
        connection.sendall(f"{len(message)}:{message}".encode())
        *_, error, result = receive()
        assert not error
        return result

    with subprocess.Popen([path, "--headless", "--marionette", "--profile", tmp_path]) as firefox:
        try:
            while not ((port := tmp_path / "MarionetteActivePort").exists() and port.read_text()):
                assert firefox.poll() is None
                sleep(0.1)
            with socket.create_connection(("127.0.0.1", int(port.read_text())), 90) as connection:
                stream = connection.makefile("rb")
                receive()
                call("NewSession")
                call("Navigate", url=url + FROM_SECOND_8)
                check_tour(*call("ExecuteScript", script=f"return ({TOUR})()")["value"])
        finally:
            firefox.terminate()


def test_a_file_plays_as_it_is_or_is_converted_if_that_fails(page):
    for converted in (False, True):
        page.goto("/?view=watch&play=rise/rise_01.mp4")
        page.wait_for_function(PLAYING, arg=0)
        assert any("/part?" in request for request in page.requests) == converted
        page.route(re.compile("/api/file"), lambda route: route.fulfill(body="no video"))


def test_searches_are_refined_and_have_addresses(page):
    page.goto("/")
    expect(page.locator(".missing")).to_contain_text("has moved")
    page.get_by_label("Filter by name").fill("nothing")
    expect(page.get_by_text("No video has “nothing” in its name")).to_be_visible()
    page.get_by_label("Filter by name").fill(" onerror ")
    expect(page.locator(".card .name")).to_have_text([NASTY])
    page.get_by_text("Find similar").dblclick(delay=60)
    expect(page.locator("#status")).to_be_focused()
    names = page.locator(".card .name")
    expect(names.first).to_have_text("rise/rise_00.mp4")
    expect(page.locator(".verdict").first).to_contain_text("nearly the same")
    expect(page.locator(".verdict").last).to_have_text("0 · unrelated")
    assert sum("/api/search?" in request for request in page.requests) == 1

    page.locator(".card").first.get_by_text("Not this").press("Enter")
    expect(names.first).not_to_have_text("rise/rise_00.mp4")
    expect(page.locator("#status")).to_be_focused()
    page.locator(".card").first.get_by_text("More like this").press("Enter")
    expect(names).to_have_count(17)
    refined = names.all_inner_texts()
    page.reload()
    expect(names).to_have_text(refined)
    for move, count in ((page.go_back, 18), (page.go_back, 19), (page.go_back, 1), (page.go_forward, 19)):
        move()
        expect(names).to_have_count(count)
    assert not page.locator("img[onerror]").count()

    page.get_by_label("start").fill("99")
    page.get_by_label("start").press("Enter")
    expect(page.locator(".error")).to_contain_text("before 99 s; choose an earlier start.")
    expect(names).to_have_count(0)


def drag(page, target, start, end):
    box = target.bounding_box()
    for step, (x, y) in enumerate((start, *end)):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"], steps=3)
        if not step:
            page.mouse.down()
    page.mouse.up()


def test_a_dragged_range_searches_and_a_hit_plays_from_its_moment(page):
    page.goto("/?view=watch&play=long.avi")
    page.wait_for_function(PLAYING, arg=0)
    drag(page, page.locator(".area"), (0.25, 0.1), [(0.5, 0.1)])
    page.get_by_text("Search with this range").click()
    source = page.locator(".tile source").first.get_attribute("src")
    assert list(map(float, re.search("start=(.*)&end=(.*)&", source).groups())) == pytest.approx(
        [6, 12], abs=0.1
    )
    hit = page.locator(".card", has_text="long.avi").first
    seconds = re.match(r"0:(\S+) to", hit.locator(".facts").inner_text())[1]
    hit.locator(".open").click()
    page.wait_for_function(PLAYING, arg=float(seconds))
    assert page.evaluate(CLOCK)[1] == pytest.approx(float(seconds) + 1.5, abs=2)
    expect(page.get_by_role("group", name="Hits").locator(".span").first).to_be_visible()


def drop(page, path):
    """This is the browser's own drag and drop, and no made-up event."""
    browser, data = (
        page.context.new_cdp_session(page),
        {"items": [], "files": [str(path)], "dragOperationsMask": 1},
    )
    expect(page.locator(".card, .error").first).to_be_visible()
    for kind, y in (("dragEnter", 20), ("dragOver", 200), ("drop", 200)):  # it falls as it enters an element
        browser.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": y, "data": data})


def test_dropped_files(page, site, tmp_path):
    frames = [frame.pixels for frame in tssl.read_frames(site / "videos/long.avi", span=(10, 14))]
    write_video(tmp_path / "excerpt.mp4", frames, 5)
    page.goto("/")
    drop(page, tmp_path / "excerpt.mp4")
    expect(page.locator(".card .facts").first).to_have_text(re.compile(r"^0:10.0 to 0:1[34].\d of 0:2"))
    before = page.locator(".verdict").all_inner_texts()
    page.locator("#motion").fill("0")
    expect(page.locator(".verdict")).not_to_have_text(before)
    assert sum("/uploads" in request for request in page.requests) == 1

    Image.fromarray(frames[0]).save(tmp_path / "still.png")
    page.locator("#file").set_input_files(tmp_path / "still.png")
    expect(page.locator("#motion")).to_be_disabled()
    expect(page.get_by_text("An image has no motion")).to_be_visible()
    write_video(tmp_path / "slow.mp4", frames[:13], 0.1)
    drop(page, tmp_path / "slow.mp4")
    expect(page.get_by_text("only two minutes are read")).to_be_visible()
    (tmp_path / "notes.txt").write_text("hello")
    drop(page, tmp_path / "notes.txt")
    expect(page.locator(".error")).to_contain_text("notes.txt: it is damaged or is no video")
    expect(page.locator(".card")).to_have_count(0)


def marked(page, table):
    expect(page.locator("#marked")).to_contain_text("Saved in")
    expect(page.locator(".pending")).to_have_count(0)
    return sorted((round(row.start), round(row.end), row.label) for row in read_table(table))


def test_marks_are_made_by_keyboard_and_train_a_model(page, table, site):
    page.goto("/?view=watch&play=long.avi")
    page.wait_for_function(PLAYING, arg=0)
    page.evaluate("() => { const v = document.querySelector('.screen video'); v.pause(); v.currentTime = 0 }")
    for label in ("=up", "<i>down"):
        page.get_by_label("New label").fill(label)
        page.get_by_label("New label").press("Enter")
    for key in "1>>>2>>>2<<[>]1":
        page.keyboard.press({">": "ArrowRight", "<": "ArrowLeft"}.get(key, key))
    assert marked(page, table) == [(0, 3, "=up"), (3, 4, "<i>down"), (4, 5, "=up"), (5, 6, "<i>down")]
    page.keyboard.press("Control+z")
    expect(page.get_by_role("group", name="Labels").locator(".span")).to_have_text(["=up", "<i>down"])
    assert marked(page, table) == [(0, 3, "=up"), (3, 6, "<i>down")]

    page.get_by_text("Fit and suggest").click()
    expect(page.locator("progress")).to_be_visible()
    expect(page.locator("#status")).to_contain_text("least certain first")
    scores = [int(text.split()[0]) for text in page.locator(".verdict").all_inner_texts()]
    assert scores == sorted(scores)
    page.locator(".card .open").first.click()
    shown = page.locator(".chosen b")
    expect(shown).to_contain_text("The model suggests")
    before = page.url
    page.keyboard.press("Enter")
    expect(page).not_to_have_url(before)
    expect(page.locator(".keys button[aria-pressed]")).to_have_count(2)
    page.keyboard.press("2")
    page.get_by_role("link", name="Label", exact=True).click()
    expect(page.get_by_text("has 4 marks")).to_be_visible()
    assert tssl.Model.load(site / "index-workbench/model").labels == ["<i>down", "=up"]


def test_a_mark_waits_for_the_server_and_outlives_an_older_copy(page, table):
    table.write_text(older := "video,label\nrise/rise_00.mp4,up\n")
    page.goto(f"/?view=watch&play={quote(quote(NASTY))}")
    expect(page.locator(".keys kbd")).to_have_text("1")
    page.route("**/api/marks", lambda route: route.abort())
    page.keyboard.press("1")
    expect(page.locator("#notices")).to_contain_text("1 change not saved yet")
    expect(page.locator("h1")).not_to_have_text(NASTY)  # it has gone on to the next video
    page.unroute("**/api/marks")
    expect(page.locator("#notices")).to_be_empty()
    assert table.read_text() == f"{older}{NASTY},up\n"
    table.write_text(older)
    page.goto("/?view=label")
    page.get_by_text("Put back").click()
    expect(page.get_by_text("has 2 marks")).to_be_visible()


def test_the_map_selects_and_duplicates_stand_side_by_side(page):
    page.goto("/?view=map")
    expect(page.get_by_text("cluster 1")).to_be_visible()
    page.get_by_text("Lasso", exact=True).click()
    drag(page, page.locator("canvas"), (0.01, 0.01), [(0.99, 0.01), (0.99, 0.99), (0.01, 0.99)])
    page.reload()
    expect(page.locator("#status")).to_have_text("20 videos selected.")
    with page.expect_download() as saved:
        page.get_by_text("Save as a table").click()
    assert len(read_table(saved.value.path(), needs_splits=False)) == 20
    x, y = page.evaluate("async () => [...new Float32Array(await (await fetch('api/map')).arrayBuffer())]")[
        4 * 19 :
    ][:2]
    page.goto(f"/?view=map&colour=oddness&at={x},{y},50")
    page.locator("canvas").hover()
    expect(page.locator(".tip img")).to_be_visible()
    page.get_by_role("link", name="Duplicates").click()
    expect(page.locator(".pair", has_text=NASTY).locator(".name")).to_contain_text(["rise/rise_00.mp4"])


def test_the_report_opens_from_its_file_on_a_phone(page, site):
    page.set_viewport_size({"width": 380, "height": 700})
    for address in ((site / "report.html").as_uri(), "/report"):
        page.goto(address)
        expect(page.locator(".summary")).to_contain_text("without a head")
        assert page.evaluate("[...document.images].every(i => i.naturalWidth) && document.images.length") > 3
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
