"""Make the README's picture from generated recordings. It needs Chromium.

python docs/picture.py FOLDER
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

import tssl

work = Path(sys.argv[1])
made = tssl.synthetic_recordings(work / "recordings")
tssl.run(made / "videos", work / "timelines", image_size=98)
shutil.copy(made / "marks.csv", work / "marks.csv")
serving = [
    Path(sys.executable).with_name("tssl"),
    "serve",
    "--index",
    "timelines",
    "--dataset",
    "marks.csv",
    "--port",
    "0",
]
with (
    subprocess.Popen(serving, cwd=work, stderr=subprocess.PIPE, text=True) as server,
    sync_playwright() as playwright,
):
    try:
        address = re.search(r"http://\S+", server.stderr.readline())[0]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(base_url=address, viewport={"width": 1100, "height": 620})
        page.set_default_timeout(300_000)
        page.goto("/?view=label&fit=now")
        page.wait_for_selector(".card")
        page.goto("/?view=watch&play=day4.mp4&t=9")
        page.get_by_role("button", name="Find phases").click()
        page.get_by_role("group", name="Phases").locator(".span").first.wait_for()
        page.goto("/?view=watch&play=day4.mp4&t=9")
        page.wait_for_timeout(5000)
        page.locator("#marked").evaluate("line => line.remove()")  # it has this machine's path
        page.screenshot(path=Path(__file__).with_name("page.png"))
    finally:
        server.terminate()
