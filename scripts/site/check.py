"""Open the pages of _site/ in Chromium, at two widths in two themes, and list what a reader would find broken.

Arguments restrict the check to the pages whose path contains one of them.
"""

import itertools
import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urldefrag

from playwright.sync_api import Page, sync_playwright

SITE, SCREENSHOTS = Path("_site"), Path("screenshots")
WIDTHS = {"desktop": 1280, "phone": 390}
PHOTOGRAPHED = ("index.html", "nbs/index.html", "results/", "reference/mesa.html", "nbs/guide/")

FIND_CONTENT_FAULTS = r"""() => {
    const main = document.querySelector("main"), prose = main.cloneNode(true), faults = [];
    prose.querySelectorAll("pre, code, math, script, style").forEach(element => element.remove());
    for (const image of main.querySelectorAll("img")) {
        const name = image.getAttribute("src").slice(-60);
        if (!image.naturalWidth) faults.push("missing figure " + name);
        if (image.alt.trim().split(" ").length < 3) faults.push("no alt text for " + name);
        if (!image.closest("a.lightbox")) faults.push("no lightbox for " + name);
    }
    for (const block of main.querySelectorAll("pre")) if (/^#\|/m.test(block.textContent)) faults.push("raw directive");
    const raw = prose.textContent.match(/\$[^$]+\$|\\[a-z]{3,}|\| -{3,}|\*\*|<Figure|<IPython/);
    if (raw) faults.push("unrendered " + raw[0].slice(0, 60));
    for (const heading of main.querySelectorAll("h2")) {
        if (heading.textContent.length > 100) faults.push("prose in a heading: " + heading.textContent.slice(0, 40));
        const link = `#TOC a[data-scroll-target="#${heading.parentElement.id}"]`;
        if (!document.querySelector(link)) faults.push("not in the table of contents: " + heading.textContent);
    }
    if (!document.querySelector("#quarto-sidebar a.active")) faults.push("not in the sidebar");
    return faults;
}"""
FIND_LAYOUT_FAULTS = r"""async theme => {
    if (!document.body.classList.contains("quarto-" + theme)) window.quartoToggleColorScheme();
    for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
    const faults = [], main = document.querySelector("main"), right = main.getBoundingClientRect().right;
    if (document.documentElement.scrollWidth > innerWidth + 1) faults.push("wider than the window");
    for (const element of main.querySelectorAll("pre, table, img, math, div.sourceCode, .cell-output")) {
        if (element.scrollWidth > element.clientWidth + 2 && element.clientWidth || element.getBoundingClientRect().right > right + 2)
            faults.push(`${element.localName} overflows: ${element.textContent.trim().slice(0, 40).replace(/\s+/g, " ")}`);
    }
    const isDark = +getComputedStyle(document.body).backgroundColor.match(/\d+/)[0] < 128;
    if (isDark !== (theme === "dark")) faults.push("wrong background");
    return faults;
}"""


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *args: object) -> None:
        pass


def check_layouts(page: Page, name: str) -> list[str]:
    faults = []
    for theme, (device, width) in itertools.product(("dark", "light"), WIDTHS.items()):
        page.set_viewport_size({"width": width, "height": 1600})
        faults += [
            f"({device}, {theme}) {fault}" for fault in page.evaluate(FIND_LAYOUT_FAULTS, theme)
        ]
        if name.startswith(PHOTOGRAPHED):
            page.screenshot(
                path=SCREENSHOTS / f"{device}-{theme}" / f"{name.replace('/', '-')}.png"
            )
    return faults


def check_search(page: Page, base_url: str) -> list[str]:
    page.set_viewport_size({"width": WIDTHS["desktop"], "height": 900})
    page.goto(f"{base_url}index.html")
    page.click("#quarto-search button")
    page.keyboard.insert_text("load_policy")
    page.wait_for_selector(".search-result-link")
    targets = page.evaluate(
        "[...document.querySelectorAll('.search-result-link')].map(link => link.href)"
    )
    is_found = any(target.endswith("#policy_files.load_policy") for target in targets)
    return [] if is_found else ["a search for load_policy does not list its reference entry"]


def check_link(link: str, anchors: dict[str, set[str]]) -> bool:
    target, fragment = map(unquote, urldefrag(link))
    target += "index.html" * (SITE / target).is_dir()
    return (SITE / target).is_file() and (
        not fragment or fragment in anchors.get(target, [fragment])
    )


def check_site(base_url: str, names: list[str]) -> list[str]:
    faults, links, anchors = [], {}, {}
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium or sys.exit("Chromium is not on the PATH.")
        )
        page = browser.new_page(reduced_motion="reduce")
        page.on(
            "console",
            lambda log: faults.extend([f"{page.url}: {log.text}"] * (log.type == "error")),
        )
        page.on("pageerror", lambda error: faults.append(f"{page.url}: {error}"))
        # The site must not depend on another host.
        page.route(lambda url: not url.startswith(base_url), lambda route: route.abort())
        for name in names:
            page.goto(base_url + name)
            found = page.evaluate(FIND_CONTENT_FAULTS) + check_layouts(page, name)
            faults += [f"{name}: {fault}" for fault in found]
            urls = page.evaluate("[...document.querySelectorAll('a[href]')].map(link => link.href)")
            links |= {url.removeprefix(base_url): name for url in urls if url.startswith(base_url)}
            anchors[name] = set(
                page.evaluate("[...document.querySelectorAll('[id]')].map(node => node.id)")
            )
        faults += check_search(page, base_url)
    return faults + [
        f"{name}: broken link to {link}"
        for link, name in links.items()
        if not check_link(link, anchors)
    ]


if __name__ == "__main__":
    names = [path.relative_to(SITE).as_posix() for path in sorted(SITE.rglob("*.html"))]
    names = [name for name in names if any(part in name for part in sys.argv[1:] or [""])]
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=str(SITE)))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    faults = check_site(
        f"http://127.0.0.1:{server.server_port}/", names or sys.exit("No page; run `make docs`.")
    )
    print(*faults, f"{len(names)} pages, {len(faults)} faults", sep="\n")
    sys.exit(bool(faults))
