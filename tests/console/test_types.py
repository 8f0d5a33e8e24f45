import pytest
from playwright.async_api import expect
from pydantic import BaseModel

pytestmark = pytest.mark.asyncio(loop_scope="session")


class Export(BaseModel):
    shop: str


async def test_a_type_and_a_key_are_steered_from_the_types_page(app, page, confirm):
    @app.operation("export", fair_by=lambda value: value.shop)
    async def export(value: Export) -> None: ...

    handle = await export.defer(Export(shop="<acme>"))
    await page.goto("/console/types")
    await confirm("Pause", reason="a bad deploy", minutes="600")
    await expect(page.locator(".why")).to_contain_text("a bad deploy")
    await confirm("Pause", reason="it floods")  # the button that is left is the key's
    await confirm("Limit", running="3", reason="gently")
    await expect(page.locator(".limit")).to_contain_text("3 at once (set by local)")
    await confirm("Reset limit")
    await confirm("Resume")
    await expect(page.locator(".why, .limit")).to_have_count(0)
    await page.set_viewport_size({"width": 360, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") == 360

    await page.goto("/console")
    await expect(page.locator(".alerts")).to_contain_text("export has paused keys")
    await expect(page.locator(".alerts")).to_contain_text("Nothing is stuck")
    await page.goto(f"/console/operations/{handle.id}")
    await expect(page.locator(".waits")).to_contain_text("The key <acme> is paused by local")
