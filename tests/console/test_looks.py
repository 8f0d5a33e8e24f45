"""Every page is accessible in both colour schemes, and fits a phone."""

import pytest

from duly.web.console.menu import SECTIONS
from duly.web.core.pages import ConsolePage
from tests.console.shop import Shop

pytestmark = pytest.mark.asyncio(loop_scope="session")

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
# The scheme changes only colours, so the second look at a page has only the rules about those.
_BY_COLOUR = ["color-contrast", "link-in-text-block"]
# Showing a page in the tab that has axe-core is far cheaper than loading both for each page.
_SHOW = """(html) => {
  const page = new DOMParser().parseFromString(html, "text/html");
  document.title = page.title;
  document.body.replaceWith(page.body);
}"""
# A card hides what overflows it, and a table scrolls, so the page's own width does not tell.
_OVERFLOWING = """() => [document.documentElement, ...document.querySelectorAll(".card, .scroll")]
  .filter((each) => each.scrollWidth > each.clientWidth)
  .map((each) => `too wide: ${each.innerText.slice(0, 60)}`)"""
# Rows that differ only in their text fare alike, so one of each kind is audited.
_AUDIT = """async (rules) => {
  const kinds = new Set();
  for (const row of document.querySelectorAll("tbody tr, .partitions li, .type")) {
    const parts = [row, ...row.querySelectorAll("*")];
    const kind = parts.map((each) => each.tagName + each.className).join();
    if (kinds.has(kind)) row.remove();
    kinds.add(kind);
  }
  const options = { resultTypes: ["violations"], preload: false, ...(rules && { runOnly: rules }) };
  return (await axe.run(options)).violations
    .filter((rule) => ["serious", "critical"].includes(rule.impact))
    .flatMap((rule) => rule.nodes.map((node) => `${rule.id}: ${node.html}`));
}"""


@pytest.fixture
def shop(app):
    return Shop(app)


async def test_every_page_is_accessible_and_fits(shop, backend, page, node_modules):
    await shop.trade(backend, minutes=1)
    await shop.get_into_trouble()
    await shop.pay_a_season()
    declared = {it.path for each in SECTIONS for it in each.parts if isinstance(it, ConsolePage)}
    assert {path for path, _ in shop.pages()} == declared, "add each page to Shop.pages"

    await page.goto("/console/sign-in")
    pages = {"sign-in": await page.content()}
    async with shop.nodes(backend.url):
        for _, address in shop.pages():
            pages[address] = await (
                await page.request.get(address, fail_on_status_code=True)
            ).text()
    question = await page.request.post(
        "/console/types/limit",
        form={"type": "payment.charge", "what": "payment.charge"},
        headers={"Sec-Fetch-Site": "same-origin"},
        fail_on_status_code=True,
    )
    pages["a question"] = await question.text()

    await page.evaluate((node_modules / "axe-core/axe.min.js").read_text())
    faults = []
    for size, scheme, rules in ((DESKTOP, "light", None), (PHONE, "dark", _BY_COLOUR)):
        await page.set_viewport_size(size)
        await page.emulate_media(color_scheme=scheme)
        for name, html in pages.items():
            await page.evaluate(_SHOW, html)
            found = await page.evaluate(_OVERFLOWING) + await page.evaluate(_AUDIT, rules)
            faults += [f"{name}, {scheme}: {fault}" for fault in found]
    assert not faults, "\n".join(faults)
