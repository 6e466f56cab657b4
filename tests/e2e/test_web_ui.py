"""The web page in real Chromium, beside a simulated rig that runs in real time."""

import json
import time
import urllib.error
import urllib.request

import pytest
from PIL import Image
from selenium.webdriver import ActionChains

from etude_core.storage.workspace import Workspace
from etude_core.vision import prompt_images
from tests.support.cli_driver import CliDriver, run_etude, wait_until

INSTRUCTION = "<img src=x onerror=alert(1)> ferme le “robinet” & 'è' 是"


@pytest.fixture(scope="module")
def record_session(tmp_path_factory):
    root = tmp_path_factory.mktemp("sim")
    run_etude(root, "init", "sim")
    with CliDriver(root, "record", "--instruction", INSTRUCTION) as operator:
        url = operator.wait_for_event("page")["url"]
        operator.wait_for_event("prompt", "home")
        yield root, operator, url


def fetch_status(url, body=None, **headers):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def test_other_origins_and_wrong_tokens_are_rejected(record_session):
    root, _, url = record_session
    start_key = {"type": "key", "action": "go"}
    assert url.startswith("http://127.0.0.1:")
    assert fetch_status(f"{url}state") == 200
    assert fetch_status(f"{url}command", start_key, Origin="http://other.example") == 403
    assert fetch_status(f"{url}command", start_key, Origin="null") == 403
    assert fetch_status(f"{url}command", start_key, Host="other.example", Origin="http://other.example") == 403
    assert fetch_status(f"{url[:-3]}/command", start_key) == fetch_status(f"{url[:-3]}/camera/corner") == 403
    assert fetch_status(f"{url}command", {"type": "label", "episode": "../..", "outcome": "success"}) == 400
    assert fetch_status(f"{url}episodes/..") == 400
    assert not run_etude(root, "episodes")


def test_episode_is_run_played_back_and_relabeled_from_the_page(record_session, browser):
    root, operator, url = record_session

    def read_text(selector):
        return browser.execute_script(f"return document.querySelector('{selector}')?.textContent ?? ''")

    def read_width(selector):
        return browser.execute_script(
            f"e = document.querySelector('{selector}'); return e?.naturalWidth || e?.videoWidth"
        )

    browser.get(url)
    wait_until(lambda: "bring the arm home" in read_text("#prompt") and read_width("#cameras img") == 224)
    assert read_text("h1") == f'"{INSTRUCTION}"'
    browser.find_element("name", "go").click()
    wait_until(lambda: "start" in read_text("#prompt"))
    browser.find_element("tag name", "body").send_keys("\n")
    operator.wait_for_event("prompt", "Arrows")
    for _ in range(10):
        operator.press_key("\x1b[C", held=True)
        time.sleep(0.05)
    browser.find_element("tag name", "body").send_keys("s")
    wait_until(lambda: INSTRUCTION in read_text("#rows"))

    browser.find_element("css selector", "#rows tr").click()
    wait_until(lambda: read_width("#videos video") == 224)
    browser.find_element("name", "discarded").click()
    wait_until(lambda: "discarded" in read_text("#rows"))
    (row,) = run_etude(root, "episodes")
    assert row["outcome"] == "discarded"
    ticks = Workspace(root).episodes.load(row["episode"]).ticks
    assert ticks[-1].inputs.state[0] - ticks[0].inputs.state[0] > 0.03  # the right arrow moved the gripper, in metres
    sources = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert all(source.startswith(url) for source in sources)
    browser.get("about:blank")


def test_instruction_is_composed_from_a_crop_a_photo_and_a_sketch(record_session, browser, tmp_path):
    root, operator, url = record_session

    def drag_pointer(selector, start, offset):
        actions = ActionChains(browser).move_to_element_with_offset(
            browser.find_element("css selector", selector), *start
        )
        actions.click_and_hold().move_by_offset(*offset).release().perform()

    def wait_for_image_count(count):
        wait_until(lambda: len(browser.find_elements("css selector", "#instruction-images img")) == count)

    browser.get(url)
    wait_until(lambda: browser.execute_script("return document.querySelector('#cameras img')?.naturalWidth"))
    instruction_input = browser.find_element("id", "instruction-text")
    instruction_input.clear()
    instruction_input.send_keys("use {} to push {} from {}")  # includes the label and undo keys
    drag_pointer("#cameras img", (-20, -20), (85, 40))
    wait_for_image_count(1)
    (tmp_path / "notes.jpg").write_text("not an image")
    browser.find_element("id", "photo").send_keys(str(tmp_path / "notes.jpg"))
    wait_until(lambda: "is damaged" in browser.find_element("id", "instruction-error").text)
    Image.new("RGB", (600, 300), "blue").save(tmp_path / "mug.png")
    browser.find_element("id", "photo").send_keys(str(tmp_path / "mug.png"))
    wait_for_image_count(2)
    drag_pointer("#sketch", (-40, 0), (80, 0))
    browser.find_element("id", "add-sketch").click()
    wait_for_image_count(3)
    browser.find_element("id", "submit-instruction").click()
    operator.wait_for_event("key", "new instruction")
    summaries_before = Workspace(root).episodes.list_summaries()
    wait_until(lambda: operator.press_key("\n") and "Arrows" in browser.find_element("id", "prompt").text)
    operator.press_key("s")
    wait_until(lambda: len(Workspace(root).episodes.list_summaries()) > len(summaries_before))

    *earlier, latest = Workspace(root).episodes.list_summaries()
    assert earlier == summaries_before
    assert latest.start.instruction.encoder_text == "use this to push this from this"
    box, photo, sketch = (prompt_images.decode_jpeg(image.jpeg) for image in latest.start.instruction.images)
    assert (box.shape, photo.shape) == ((26, 56, 3), (80, 160, 3))
    assert sketch[[80, 20], 80].ravel().tolist() == pytest.approx([208, 32, 32, 255, 255, 255], abs=20)
    browser.get("about:blank")
